package burnish;

import java.nio.charset.StandardCharsets;

/** An error from the C library. */
public final class BurnishException extends RuntimeException {
    private static final long serialVersionUID = 1L;

    private final int status;

    /** burnish_jni.c calls this. */
    BurnishException(int status, byte[] message) {
        super(new String(message, StandardCharsets.UTF_8));
        this.status = status;
    }

    /** One of the {@code BN_ERROR_} codes in burnish.h. */
    public int status() {
        return status;
    }
}
