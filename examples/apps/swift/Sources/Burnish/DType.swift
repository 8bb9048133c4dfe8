import CBurnish

/// The type of a tensor's elements. The raw values are the codes in burnish.h.
public enum DType: Int32, Sendable {
    case bool = 1
    case int8, int16, int32, int64
    case uint8, uint16, uint32, uint64
    case float16, bfloat16, float32, float64
    case complex64, complex128

    init(code: bn_dtype) throws {
        guard let known = DType(rawValue: code) else {
            let reason = "the dtype \(code) is newer than this wrapper"
            throw BurnishError(status: BN_ERROR_DTYPE, description: reason)
        }
        self = known
    }
}

/// A Swift type that is laid out as the elements of some dtype are.
public protocol TensorElement {
    static var dtype: DType { get }
}

extension Bool: TensorElement { public static var dtype: DType { .bool } }
extension Int8: TensorElement { public static var dtype: DType { .int8 } }
extension Int16: TensorElement { public static var dtype: DType { .int16 } }
extension Int32: TensorElement { public static var dtype: DType { .int32 } }
extension Int64: TensorElement { public static var dtype: DType { .int64 } }
extension UInt8: TensorElement { public static var dtype: DType { .uint8 } }
extension UInt16: TensorElement { public static var dtype: DType { .uint16 } }
extension UInt32: TensorElement { public static var dtype: DType { .uint32 } }
extension UInt64: TensorElement { public static var dtype: DType { .uint64 } }
extension Float: TensorElement { public static var dtype: DType { .float32 } }
extension Double: TensorElement { public static var dtype: DType { .float64 } }
