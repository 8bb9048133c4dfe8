package burnish;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.Objects;
import java.util.concurrent.atomic.AtomicBoolean;

/**
 * An array that never changes. Only {@link #close} frees its memory, and any use after that throws
 * {@link BurnishException}. Any thread may use it.
 */
public final class Tensor implements AutoCloseable {
    final long handle;
    private final AtomicBoolean closed = new AtomicBoolean();

    Tensor(long handle) {
        this.handle = handle;
    }

    /** Copies elements in row-major order and the machine's byte order to a tensor on the CPU. */
    public static Tensor of(DType dtype, byte[] data, long... shape) {
        Objects.requireNonNull(data, "data");
        Objects.requireNonNull(shape, "shape");
        return new Tensor(Native.tensorFromBytes(data, shape, dtype.code()));
    }

    /** The same for float32. */
    public static Tensor of(float[] data, long... shape) {
        ByteBuffer bytes = ByteBuffer.allocate(Math.multiplyExact(data.length, Float.BYTES));
        bytes.order(ByteOrder.nativeOrder()).asFloatBuffer().put(data);
        return of(DType.FLOAT32, bytes.array(), shape);
    }

    public long[] shape() {
        return Native.tensorShape(handle);
    }

    public DType dtype() {
        return DType.of(Native.tensorDtype(handle));
    }

    public String device() {
        return new String(Native.tensorDevice(handle), StandardCharsets.UTF_8);
    }

    /** A copy of its elements, laid out as {@link #of(DType, byte[], long...)} takes them. */
    public byte[] toBytes() {
        return Native.tensorToBytes(handle);
    }

    /** A copy of its elements, which must be float32. */
    public float[] toFloats() {
        if (dtype() != DType.FLOAT32) {
            throw new IllegalStateException("expected a tensor of FLOAT32, got " + dtype());
        }
        byte[] bytes = toBytes();
        float[] floats = new float[bytes.length / Float.BYTES];
        ByteBuffer.wrap(bytes).order(ByteOrder.nativeOrder()).asFloatBuffer().get(floats);
        return floats;
    }

    /** A second call does nothing. */
    @Override
    public void close() {
        if (!closed.getAndSet(true)) {
            Native.tensorFree(handle);
        }
    }
}
