import burnish.BurnishException;
import burnish.DType;
import burnish.Port;
import burnish.Program;
import burnish.Tensor;
import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;

/** Classifies digits with an exported model. docs/mobile.md says how to build it. */
public final class Digits {
    private static final int CLASSES = 10;
    private static final int DEFAULT_BATCH = 32;
    private static final int HEADER_BYTES = 16;

    /** The contents of a file of images in MNIST's format, IDX. */
    private static final class Images {
        final byte[] bytes;
        final int count;
        final int height;
        final int width;

        Images(String path) throws IOException {
            if (!new File(path).isFile()) {
                throw new IOException("cannot read " + path + ": there is no such file");
            }
            bytes = Files.readAllBytes(new File(path).toPath());
            ByteBuffer header = ByteBuffer.wrap(bytes);
            // 8 stands for unsigned bytes, and 3 is the rank.
            if (bytes.length < HEADER_BYTES || header.getInt() != 0x0803) {
                throw new IOException("cannot read " + path + ": it is not an IDX file of images");
            }
            count = header.getInt();
            height = header.getInt();
            width = header.getInt();
            double size = (double) count * height * width;
            if (count < 1 || height < 1 || width < 1 || size != bytes.length - HEADER_BYTES) {
                throw new IOException("cannot read " + path + ": it is empty, or has a wrong size");
            }
        }

        Tensor batch(int first, int size) {
            int start = HEADER_BYTES + first * height * width;
            byte[] pixels = Arrays.copyOfRange(bytes, start, start + size * height * width);
            return Tensor.of(DType.UINT8, pixels, size, height, width);
        }
    }

    private static int batchSize(String text) {
        if (!text.matches("[1-9][0-9]{0,8}")) {
            throw new IllegalArgumentException("expected a batch size, got \"" + text + "\"");
        }
        return Integer.parseInt(text);
    }

    private static void checkOutputs(List<Port> outputs) {
        long[] shape = outputs.size() == 1 ? outputs.get(0).shape() : new long[0];
        if (shape.length != 2 || shape[1] != CLASSES || outputs.get(0).dtype() != DType.FLOAT32) {
            throw new IllegalArgumentException(
                    "expected ten scores for each image in float32, got the outputs " + outputs);
        }
    }

    /** Prints a line for each row: the digit, and then its ten scores. */
    private static void printScores(float[] scores) {
        for (int row = 0; row < scores.length; row += CLASSES) {
            StringBuilder line = new StringBuilder();
            int best = 0;
            for (int i = 0; i < CLASSES; i++) {
                best = scores[row + i] > scores[row + best] ? i : best;
                line.append(String.format(Locale.ROOT, " %.6f", scores[row + i]));
            }
            System.out.println(line.insert(0, best));
        }
    }

    private static void classify(String path, Images images, int batch) {
        try (Program classifier = Program.load(path, null)) {
            checkOutputs(classifier.outputs());
            String device = "";
            for (int first = 0, size; first < images.count; first += size) {
                size = Math.min(batch, images.count - first);
                try (Tensor pixels = images.batch(first, size);
                        Tensor scores = classifier.run(pixels)[0]) {
                    printScores(scores.toFloats());
                    device = scores.device();
                }
            }
            System.err.println("Classified " + images.count + " digits on " + device);
        }
    }

    public static void main(String[] arguments) {
        if (arguments.length != 2 && arguments.length != 3) {
            System.err.println("usage: java Digits CLASSIFIER IMAGES [BATCH]");
            System.exit(2);
        }
        try {
            int batch = arguments.length == 3 ? batchSize(arguments[2]) : DEFAULT_BATCH;
            classify(arguments[0], new Images(arguments[1]), batch);
            if (System.out.checkError()) {
                throw new IOException("cannot write the results");
            }
        } catch (BurnishException | IOException | IllegalArgumentException error) {
            System.err.println("digits: " + error.getMessage());
            System.exit(1);
        }
    }
}
