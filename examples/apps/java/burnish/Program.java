package burnish;

import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.atomic.AtomicBoolean;

/**
 * A loaded {@code .burnish} file. Only {@link #close} frees its memory, and to run it after that
 * throws {@link BurnishException}. Any thread may use it.
 */
public final class Program implements AutoCloseable {
    private final long handle;
    private final AtomicBoolean closed = new AtomicBoolean();
    // These are read at once, since the C library's copies would go if another thread closed it.
    private final List<Port> inputs;
    private final List<Port> outputs;
    private final List<Port> tensors;

    private Program(long handle) {
        this.handle = handle;
        inputs = ports(Native.INPUTS);
        outputs = ports(Native.OUTPUTS);
        tensors = ports(Native.TENSORS);
    }

    private List<Port> ports(int kind) {
        Port[] ports = new Port[Native.programPortCount(handle, kind)];
        for (int i = 0; i < ports.length; i++) {
            ports[i] = Native.programPort(handle, kind, i);
        }
        return Collections.unmodifiableList(Arrays.asList(ports));
    }

    /** Reads and checks a file. The device is a name such as "cpu", or null for the default. */
    public static Program load(String path, String device) {
        return new Program(Native.programLoad(Native.text(path), Native.device(device)));
    }

    /** The same for a file's bytes, such as those of an Android asset. */
    public static Program fromBytes(byte[] data, String device) {
        Objects.requireNonNull(data, "data");
        return new Program(Native.programFromBytes(data, Native.device(device)));
    }

    public List<Port> inputs() {
        return inputs;
    }

    public List<Port> outputs() {
        return outputs;
    }

    /** Its weights, constants and state. */
    public List<Port> tensors() {
        return tensors;
    }

    /** Takes a tensor for each input. Gives one for each output, which the caller closes. */
    public Tensor[] run(Tensor... arguments) {
        long[] given = new long[arguments.length];
        for (int i = 0; i < given.length; i++) {
            given[i] = arguments[i].handle;
        }
        long[] made = new long[outputs.size()];
        Native.programRun(handle, given, made);
        Tensor[] results = new Tensor[made.length];
        for (int i = 0; i < made.length; i++) {
            results[i] = new Tensor(made[i]);
        }
        return results;
    }

    /** The value that one of its tensors has now. The caller closes it. */
    public Tensor getTensor(String name) {
        return new Tensor(Native.programGetTensor(handle, Native.text(name)));
    }

    /** Gives one of its tensors a value of the same shape and dtype. */
    public void setTensor(String name, Tensor value) {
        Native.programSetTensor(handle, Native.text(name), value.handle);
    }

    /** Writes it atomically, with its tensors as they are now. */
    public void save(String path) {
        Native.programSave(handle, Native.text(path));
    }

    /** A run that is under way finishes. A second call does nothing. */
    @Override
    public void close() {
        if (!closed.getAndSet(true)) {
            Native.programFree(handle);
        }
    }
}
