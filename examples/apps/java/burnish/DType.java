package burnish;

/** The type of a tensor's elements. They are in the order of their codes in burnish.h, from 1. */
public enum DType {
    BOOL,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    COMPLEX64,
    COMPLEX128;

    int code() {
        return ordinal() + 1;
    }

    static DType of(int code) {
        return values()[code - 1];
    }
}
