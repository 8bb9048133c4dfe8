package burnish;

/** Settings of the whole process. */
public final class Burnish {
    private Burnish() {}

    /** Sets how many threads share the CPU's work, the caller included. */
    public static void setNumThreads(int count) {
        Native.setNumThreads(count);
    }

    /** Ends the worker threads and frees spare memory. Tensors and programs stay usable. */
    public static void releaseResources() {
        Native.releaseResources();
    }
}
