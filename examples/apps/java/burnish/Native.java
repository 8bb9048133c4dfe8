package burnish;

import java.nio.ByteBuffer;
import java.nio.CharBuffer;
import java.nio.charset.CharacterCodingException;
import java.nio.charset.StandardCharsets;

/**
 * The functions of burnish_jni.c. Only a device may be null. Text crosses as bytes, since JNI's
 * strings are not UTF-8 beyond U+FFFF.
 */
final class Native {
    static final int INPUTS = 0;
    static final int OUTPUTS = 1;
    static final int TENSORS = 2;

    static {
        System.loadLibrary("burnish_jni");
    }

    private Native() {}

    /** UTF-8 with a zero at the end. */
    static byte[] text(String text) {
        if (text.indexOf('\0') >= 0) {
            throw new IllegalArgumentException("a name or a path cannot hold U+0000");
        }
        try {
            ByteBuffer encoded = StandardCharsets.UTF_8.newEncoder().encode(CharBuffer.wrap(text));
            byte[] bytes = new byte[encoded.remaining() + 1];
            encoded.get(bytes, 0, bytes.length - 1);
            return bytes;
        } catch (CharacterCodingException cause) {
            throw new IllegalArgumentException("a name or a path has a lone surrogate", cause);
        }
    }

    static byte[] device(String name) {
        return name == null ? null : text(name);
    }

    static native long tensorFromBytes(byte[] data, long[] shape, int dtype);

    static native byte[] tensorToBytes(long tensor);

    static native long[] tensorShape(long tensor);

    static native int tensorDtype(long tensor);

    static native byte[] tensorDevice(long tensor);

    static native void tensorFree(long tensor);

    static native long programLoad(byte[] path, byte[] device);

    static native long programFromBytes(byte[] data, byte[] device);

    static native int programPortCount(long program, int kind);

    static native Port programPort(long program, int kind, int index);

    static native void programRun(long program, long[] inputs, long[] outputs);

    static native long programGetTensor(long program, byte[] name);

    static native void programSetTensor(long program, byte[] name, long tensor);

    static native void programSave(long program, byte[] path);

    static native void programFree(long program);

    static native void setNumThreads(int count);

    static native void releaseResources();
}
