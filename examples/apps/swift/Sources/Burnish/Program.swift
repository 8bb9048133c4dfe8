import CBurnish

/// The name and type of an input, an output or a tensor of a program.
public struct ProgramPort: Sendable {
    public let name: String
    public let dtype: DType
    /// A size that depends on the batch is nil.
    public let shape: [Int?]
}

/// A loaded `.burnish` file. Any thread may use it.
public final class Program: @unchecked Sendable {
    public let inputs: [ProgramPort]
    public let outputs: [ProgramPort]
    /// Its weights, constants and state.
    public let tensors: [ProgramPort]
    private let handle: OpaquePointer?

    /// Takes over `handle`, and frees it on an error too.
    private init(owning handle: OpaquePointer?) throws {
        func ports(
            _ count: (OpaquePointer?, UnsafeMutablePointer<Int>?) -> bn_status,
            _ describe: (OpaquePointer?, Int, UnsafeMutablePointer<bn_port>?) -> bn_status
        ) throws -> [ProgramPort] {
            try (0..<result(0) { count(handle, $0) }).map { index in
                let port = try result(bn_port()) { describe(handle, index, $0) }
                let sizes = UnsafeBufferPointer(start: port.shape, count: port.rank)
                return ProgramPort(
                    name: String(cString: port.name), dtype: try DType(code: port.dtype),
                    shape: sizes.map { $0 == BN_FREE_SIZE ? nil : Int($0) })
            }
        }
        do {
            inputs = try ports(bn_program_input_count, bn_program_input)
            outputs = try ports(bn_program_output_count, bn_program_output)
            tensors = try ports(bn_program_tensor_count, bn_program_tensor)
            self.handle = handle
        } catch {
            bn_program_free(handle)
            throw error
        }
    }

    /// Reads and checks a file. The device is a name such as "cpu", or nil for the default.
    public convenience init(path: String, device: String? = nil) throws {
        try refuseZeros(path, device)
        try self.init(owning: result(nil) { bn_program_load(path, device, $0) })
    }

    /// The same for a file's bytes.
    public convenience init(bytes: [UInt8], device: String? = nil) throws {
        try refuseZeros(device)
        try self.init(owning: result(nil) { bn_program_from_bytes(bytes, bytes.count, device, $0) })
    }

    deinit { bn_program_free(handle) }

    /// Takes a tensor for each input, and gives one for each output.
    public func run(_ arguments: [Tensor]) throws -> [Tensor] {
        var made = [OpaquePointer?](repeating: nil, count: outputs.count)
        try call(with: arguments) { bn_program_run(handle, $0, $0.count, &made, made.count) }
        // Each handle gets its owner before any error is thrown.
        return try made.map { handle in Result { try Tensor(owning: handle) } }.map { try $0.get() }
    }

    /// The value that one of its tensors has now.
    public func tensor(named name: String) throws -> Tensor {
        var made: OpaquePointer?
        try refuseZeros(name)
        try call { _ in bn_program_get_tensor(handle, name, &made) }
        return try Tensor(owning: made)
    }

    /// Gives one of its tensors a value of the same shape and dtype.
    public func setTensor(named name: String, to value: Tensor) throws {
        try refuseZeros(name)
        try call(with: [value]) { bn_program_set_tensor(handle, name, $0[0]) }
    }

    /// Writes it atomically, with its tensors as they are now.
    public func save(to path: String) throws {
        try refuseZeros(path)
        try call { _ in bn_program_save(handle, path) }
    }

    /// Keeps the program and `tensors` alive for the length of a C call.
    private func call(with tensors: [Tensor] = [], _ body: ([OpaquePointer?]) -> bn_status) throws {
        try withExtendedLifetime(self) { try Tensor.withHandles(tensors) { try check(body($0)) } }
    }
}
