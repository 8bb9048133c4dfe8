import CBurnish

/// An error from the C library.
public struct BurnishError: Error, CustomStringConvertible {
    /// One of the `BN_ERROR_` codes in burnish.h.
    public let status: Int32
    public let description: String
}

/// Sets how many threads share the CPU's work, the caller included.
public func setNumThreads(_ count: Int32) throws {
    try check(bn_set_num_threads(count))
}

/// Ends the worker threads and frees spare memory. Tensors and programs stay usable.
public func releaseResources() throws {
    try check(bn_release_resources())
}

func check(_ status: bn_status) throws {
    if status != BN_OK {
        throw BurnishError(status: status, description: String(cString: bn_last_error()))
    }
}

/// What a C function writes through its last argument.
func result<T>(_ initial: T, _ call: (UnsafeMutablePointer<T>) -> bn_status) throws -> T {
    var value = initial
    try check(call(&value))
    return value
}

/// C would take a zero for the end of the text, and so open some other file.
func refuseZeros(_ texts: String?...) throws {
    if texts.contains(where: { $0?.utf8.contains(0) ?? false }) {
        let reason = "a name or a path cannot hold U+0000"
        throw BurnishError(status: BN_ERROR_ARGUMENT, description: reason)
    }
}
