import burnish.Burnish;
import burnish.BurnishException;
import burnish.DType;
import burnish.Program;
import burnish.Tensor;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.concurrent.Callable;
import java.util.stream.IntStream;

/** Uses the wrapper on counter.burnish, and prints what it sees for test_java_app.py to judge. */
public final class Checks {
    private static final String WORD = "gr\u00f6\u00dfe \ud83d\udd25";
    private static PrintStream out;

    private static void show(String name, Callable<Object> action) {
        try {
            out.println(name + "\t" + action.call());
        } catch (BurnishException error) {
            out.println(name + "\t" + error.status() + " " + error.getMessage());
        } catch (Exception error) {
            out.println(name + "\t" + error.getClass().getSimpleName());
        }
    }

    private static String floats(Tensor owned) {
        try (Tensor tensor = owned) {
            String type = tensor.dtype() + Arrays.toString(tensor.shape());
            return type + Arrays.toString(tensor.toFloats());
        }
    }

    private static String count(Program program) {
        try (Tensor x = Tensor.of(new float[] {1, 2, 3, 4, 5, 6}, 2, 3);
                Tensor rows = Tensor.of(DType.INT32, new byte[8], 2)) {
            Tensor[] results = program.run(x, rows);
            return floats(results[0]) + " " + floats(results[1]);
        }
    }

    public static void main(String[] arguments) throws Exception {
        out = new PrintStream(System.out, true, "UTF-8");
        Burnish.setNumThreads(2);
        byte[] file = Files.readAllBytes(Paths.get("counter.burnish"));
        Program program = Program.fromBytes(file, "cpu");
        show("dtypes", () -> Arrays.toString(DType.values()));
        show("ports", () -> program.inputs() + " " + program.outputs());
        Object[] names = program.tensors().stream().map(port -> port.name()).sorted().toArray();
        show("tensors", () -> Arrays.toString(names));
        try (Tensor table = Tensor.of(new float[] {7, 8, 9}, 3)) {
            program.setTensor("table", table);
        }
        show("run", () -> count(program));
        Burnish.releaseResources();
        IntStream.range(0, 99).parallel().forEach(i -> count(program));
        program.save(WORD + ".burnish");
        try (Program again = Program.load(WORD + ".burnish", null)) {
            show("saved", () -> floats(again.getTensor("total")));
        }

        show("scalar", () -> floats(Tensor.of(new float[] {1.5f})));
        show("empty", () -> floats(Tensor.of(new float[0], 0, 3)));
        Tensor bytes = Tensor.of(DType.INT8, new byte[] {-1, 2}, 2);
        show("bytes", () -> Arrays.toString(bytes.toBytes()) + " " + bytes.device());
        show("not floats", bytes::toFloats);
        show("short data", () -> Tensor.of(new float[2], 3));
        show("many axes", () -> Tensor.of(new float[0], new long[1000]));
        show("null data", () -> Tensor.of(DType.INT8, null, 1));
        show("null shape", () -> Tensor.of(new float[1], (long[]) null));
        show("null input", () -> program.run(bytes, null));
        show("null file", () -> Program.fromBytes(null, null));
        show("no inputs", () -> program.run());
        show("no bytes", () -> Program.fromBytes(new byte[0], null));
        show("no device", () -> Program.load("counter.burnish", WORD));
        show("no tensor", () -> program.getTensor(WORD));
        show("zero", () -> Program.load("counter.burnish\0.txt", null));
        show("surrogate", () -> Program.load("\ud83d", null));

        for (int i = 0; i < 2; i++) {
            bytes.close();
            program.close();
        }
        show("closed tensor", bytes::toBytes);
        show("closed program", () -> count(program));
    }
}
