package burnish;

import java.nio.charset.StandardCharsets;
import java.util.Arrays;

/** The name and type of an input, an output or a tensor of a program. */
public final class Port {
    /** A size that depends on the batch. */
    public static final long FREE_SIZE = -1;

    private final String name;
    private final DType dtype;
    private final long[] shape;

    /** burnish_jni.c calls this. */
    Port(byte[] name, int dtype, long[] shape) {
        this.name = new String(name, StandardCharsets.UTF_8);
        this.dtype = DType.of(dtype);
        this.shape = shape;
    }

    public String name() {
        return name;
    }

    public DType dtype() {
        return dtype;
    }

    public long[] shape() {
        return shape.clone();
    }

    @Override
    public String toString() {
        return name + ": " + dtype + Arrays.toString(shape);
    }
}
