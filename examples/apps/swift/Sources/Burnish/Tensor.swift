import CBurnish

/// An array that never changes. Any thread may use it.
public final class Tensor: @unchecked Sendable {
    public let dtype: DType
    public let shape: [Int]
    public let device: String
    private let handle: OpaquePointer?

    /// Takes over `handle`, and frees it on an error too.
    init(owning handle: OpaquePointer?) throws {
        do {
            var sizes = [Int64](repeating: 0, count: try result(0) { bn_tensor_rank(handle, $0) })
            try check(bn_tensor_shape(handle, &sizes, sizes.count))
            var name = [CChar](repeating: 0, count: 32)
            try check(bn_tensor_device(handle, &name, name.count))
            dtype = try DType(code: result(0) { bn_tensor_dtype(handle, $0) })
            shape = sizes.map { Int($0) }
            device = String(decoding: name.prefix { $0 != 0 }.map { UInt8($0) }, as: UTF8.self)
            self.handle = handle
        } catch {
            bn_tensor_free(handle)
            throw error
        }
    }

    /// Copies elements in row-major order to a tensor on the CPU.
    public convenience init<T: TensorElement>(_ elements: [T], shape: [Int]) throws {
        try self.init(owning: elements.withUnsafeBytes { try Tensor.make($0, T.dtype, shape) })
    }

    /// The same for the bytes of any dtype, in the machine's byte order.
    public convenience init(bytes: [UInt8], dtype: DType, shape: [Int]) throws {
        try self.init(owning: bytes.withUnsafeBytes { try Tensor.make($0, dtype, shape) })
    }

    private static func make(_ bytes: UnsafeRawBufferPointer, _ dtype: DType, _ shape: [Int]) throws
        -> OpaquePointer?
    {
        let sizes = shape.map { Int64($0) }
        return try result(nil) {
            bn_tensor_from_bytes(
                bytes.baseAddress, bytes.count, sizes, sizes.count, dtype.rawValue, "cpu", $0)
        }
    }

    deinit { bn_tensor_free(handle) }

    /// A copy of its elements in row-major order. `type` must be that of its dtype.
    public func elements<T: TensorElement>(_ type: T.Type) throws -> [T] {
        guard T.dtype == dtype else {
            let reason = "expected a tensor of \(T.dtype), got \(dtype)"
            throw BurnishError(status: BN_ERROR_DTYPE, description: reason)
        }
        return try copy()
    }

    /// The same as bytes, for any dtype.
    public func bytes() throws -> [UInt8] {
        try copy()
    }

    private func copy<T>() throws -> [T] {
        try Tensor.withHandles([self]) { _ in
            let size = try result(0) { bn_tensor_byte_size(handle, $0) }
            let count = size / MemoryLayout<T>.stride
            return try [T](unsafeUninitializedCapacity: count) { buffer, written in
                try check(bn_tensor_to_bytes(handle, buffer.baseAddress, size))
                written = count
            }
        }
    }

    /// Swift may otherwise free a tensor as soon as its handle has been read.
    static func withHandles<T>(_ tensors: [Tensor], _ body: ([OpaquePointer?]) throws -> T) rethrows
        -> T
    {
        try withExtendedLifetime(tensors) { try body(tensors.map(\.handle)) }
    }
}
