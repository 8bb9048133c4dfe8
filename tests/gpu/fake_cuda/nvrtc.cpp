// NVRTC, on the host's C++ compiler.
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <regex.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "host.h"

#define API extern "C" __attribute__((visibility("default"))) int

using std::string;
using std::filesystem::path;
using Strings = std::vector<string>;

enum { SUCCESS = 0, INVALID_OPTION = 5, COMPILATION = 6 };

// Those of NVRTC 13.0.
constexpr int ARCHITECTURES[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};

// It has machine code or PTX, as its options ask.
struct Program {
    string source, file, log, cubin, ptx;
};

struct Failure {
    int code;
    string log;
};

// The text before the first match, the groups, and the text after; nothing if there is no match.
// This is POSIX's engine because `<regex>` takes seconds to compile.
static Strings split(const string& text, const char* pattern) {
    regex_t regex;
    regmatch_t match[8];
    regcomp(&regex, pattern, REG_EXTENDED);
    Strings parts;
    if (regexec(&regex, text.c_str(), std::size(match), match, 0) == 0) {
        parts.push_back(text.substr(0, match->rm_so));
        for (auto group = match + 1; group <= match + regex.re_nsub; group++)
            parts.push_back(text.substr(std::max(group->rm_so, 0), group->rm_eo - group->rm_so));
        parts.push_back(text.substr(match->rm_eo));
    }
    regfree(&regex);
    return parts;
}

// Rewrites the constructs that no macro can turn into host code.
static string for_host(string text) {
    const char* shared = R"(extern __shared__[^;]* (\w+) (\w+)\[\];)";
    const char* atomic = R"re(asm volatile\("atom\.relaxed\.(\w+)\.\w+ [^"]*" : )re"
                         R"re("=."\((\w+)\) : "l"\((\w+)\), "."\((\w+)\) *\);)re";
    for (Strings p; !(p = split(text, shared)).empty();)
        text = p[0] + "auto " + p[2] + " = (" + p[1] + "*)sim::self->shared;" + p[3];
    for (Strings p; !(p = split(text, atomic)).empty();)
        text = p[0] + p[2] + " = sim::atom_" + p[1] + "(" + p[3] + ", " + p[4] + ");" + p[5];
    const char* other = R"re(asm (volatile)?\("([a-z0-9._:]+) ([^"]*)" :([^:;]*):([^:;]*)(: "memory")?\);)re";
    string done;
    for (Strings p; !(p = split(text, other)).empty(); text = p[7]) {
        string name = p[2], operands;
        if (size_t at = name.find("::cta"); at != string::npos) name.erase(at, 5);
        std::replace(name.begin(), name.end(), '.', '_');
        for (const string& list : {p[4], p[5]})
            if (list.find('"') != string::npos) operands += "," + list;
        for (size_t at; (at = operands.find('"')) != string::npos;)
            operands.erase(at, operands.find('"', at + 1) + 1 - at);
        // A copy's sizes and a wait's count are in the instruction itself.
        Strings literal = {"", "", " " + p[3]};
        while (name.find("cp_async") == 0 && !(literal = split(literal[2], " ([0-9]+)")).empty())
            operands += "," + literal[1];
        done += p[0] + "sim::ptx::" + name + "(__COUNTER__" + operands + ");";
    }
    return done + text;
}

static std::vector<char*> pointers(Strings& strings) {
    std::vector<char*> out;
    for (string& text : strings) out.push_back(text.data());
    out.push_back(nullptr);
    return out;
}

static string read_file(const path& file) {
    std::ostringstream text;
    text << std::ifstream(file, std::ios::binary).rdbuf();
    return text.str();
}

static bool succeeds(Strings command, const path& log) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, 2, log.c_str(), O_WRONLY | O_CREAT, 0600);
    pid_t child;
    int status = -1;
    if (!posix_spawnp(&child, command[0].c_str(), &actions, {}, pointers(command).data(), environ))
        while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
    posix_spawn_file_actions_destroy(&actions);
    return status == 0;
}

static string compile_for_host(const string& source, const string& name, const Strings& includes,
                               unsigned arch) {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(compile_for_host), &self);
    path prelude = path(self.dli_fname).parent_path() / "../include/prelude.h";
    string folder = temporary_name();
    if (!mkdtemp(folder.data())) throw Failure{COMPILATION, "cannot create " + folder};
    path input = folder + "/kernel.cpp", output = folder + "/kernel.so", log = folder + "/log";
    std::ofstream(input) << for_host(source)
                         << "\nextern \"C\" [[gnu::visibility(\"default\")]] const sim::Entry "
                         << "sim_entry = sim::Trampoline<&::" << name << ">::entry;\n";
    Strings command = {
        "c++", "-std=c++17", "-Og", "-w", "-pipe", "-s", "-shared", "-fPIC", "-fvisibility=hidden",
        "-nostdinc", "-nostdlib", "-fno-exceptions", "-fno-rtti", "-fno-math-errno",
        "-fno-strict-aliasing", "-ffp-contract=off", "-fsanitize=undefined",
#ifndef __clang__
        "-fsanitize=bounds-strict",  // Otherwise GCC skips an array that ends a struct.
#endif
        "-fno-sanitize=float-cast-overflow,vptr", "-fsanitize-undefined-trap-on-error",
        "-D__CUDA_ARCH__=" + std::to_string(10 * arch), "-include", prelude, input,
        "-o", output, "-lm",
    };
    for (const string& include : includes) command.push_back("-I" + include);
    bool compiled = succeeds(command, log);
    string result = read_file(compiled ? output : log);
    std::filesystem::remove_all(folder);
    if (!compiled) throw Failure{COMPILATION, "the host's c++ failed:\n" + result};
    return result;
}

static void* load_real(const path& library) {
    // NVRTC opens its builtins by their bare name, which works only if they are already loaded.
    glob_t found = {};
    if (!glob((library.parent_path() / "libnvrtc-builtins.so.*").c_str(), 0, nullptr, &found))
        dlopen(found.gl_pathv[0], RTLD_NOW);
    globfree(&found);
    void* handle = dlopen(library.c_str(), RTLD_NOW);
    if (!handle) throw Failure{COMPILATION, dlerror()};
    return handle;
}

static void compile_with_real(const path& library, const Program& given, Strings options) {
    static void* handle = load_real(library);
    auto real = [](const char* name, auto... arguments) {
        return reinterpret_cast<int (*)(decltype(arguments)...)>(dlsym(handle, name))(arguments...);
    };
    path beside = library.parent_path() / "../include";
    string include = "--include-path=" + text_setting("FAKE_CUDA_REAL_INCLUDE", beside.c_str());
    options.insert(options.end(), {include, include + "/cccl"});
    void* program;
    real("nvrtcCreateProgram", &program, given.source.c_str(), given.file.c_str(), 0, nullptr, nullptr);
    int code = real("nvrtcCompileProgram", program, int(options.size()), pointers(options).data());
    size_t size = 1;
    real("nvrtcGetProgramLogSize", program, &size);
    string log(size, 0);
    real("nvrtcGetProgramLog", program, log.data());
    real("nvrtcDestroyProgram", &program);
    if (code) throw Failure{code, log.c_str()};
}

// The driver finds the end of PTX by its NUL, so each byte becomes two letters.
static string as_ptx(const string& image) {
    string text = sim::Image::PTX;
    for (unsigned char byte : image) text += {char('a' + byte / 16), char('a' + byte % 16)};
    return text;
}

static void compile(Program& program, const Strings& options) {
    const string& source = program.source;
    Strings kernel = split(source, R"(extern "C" __global__ void )"
                                   R"((__launch_bounds__\(([0-9]+)\))?\s*(\w+)\()");
    string name = kernel.empty() ? "unnamed" : kernel[3];
    if (path folder = text_setting("FAKE_CUDA_DUMP"); !folder.empty()) {
        std::filesystem::create_directories(folder);
        string hash = std::to_string(std::hash<string>()(source));
        std::ofstream dump(folder / (name.substr(0, 100) + "-" + hash + ".cu"));
        dump << "// " << program.file;
        for (const string& option : options) dump << " " << option;
        dump << "\n" << source;
    }

    sim::Image image = {};
    Strings includes, others;
    bool is_virtual = false;
    for (const string& option : options) {
        Strings include = split(option, "^(--include-path=|-I)");
        Strings arch = split(option, "^(--gpu-architecture|-arch)=(sm|compute)_([0-9]+)[af]?$");
        include.empty() ? others.push_back(option) : includes.push_back(include.back());
        if (!arch.empty()) image.arch = std::stoi(arch[3]), is_virtual = arch[2] == "compute";
    }
    if (!std::count(std::begin(ARCHITECTURES), std::end(ARCHITECTURES), image.arch))
        throw Failure{INVALID_OPTION, "invalid value for --gpu-architecture"};
    if (string real = text_setting("FAKE_CUDA_REAL_NVRTC"); !real.empty())
        compile_with_real(real, program, others);
    if (kernel.empty()) throw Failure{COMPILATION, "the source has no extern \"C\" kernel"};

    bool runs = setting("FAKE_CUDA_RUN", 1);
    string object = runs ? compile_for_host(source, name, includes, image.arch) : "";
    memcpy(image.magic, image.MAGIC, sizeof image.magic);
    image.max_threads = kernel[2].empty() ? -1 : std::stoi(kernel[2]);
    image.waits = !split(source, R"(__sync|wmma|\.sync\.)").empty();
    image.name_size = name.size();
    image.object_size = object.size();
    string bytes = string(reinterpret_cast<char*>(&image), sizeof image) + name + object;
    is_virtual ? program.ptx = as_ptx(bytes) : program.cubin = bytes;
}

API nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, SUCCESS; }

API nvrtcGetNumSupportedArchs(int* out) { return *out = std::size(ARCHITECTURES), SUCCESS; }
API nvrtcGetSupportedArchs(int* out) {
    return memcpy(out, ARCHITECTURES, sizeof ARCHITECTURES), SUCCESS;
}

API nvrtcCreateProgram(Program** out, const char* source, const char* file, int, void*, void*) {
    return *out = new Program{source, file, {}, {}, {}}, SUCCESS;
}

API nvrtcCompileProgram(Program* program, int count, const char** options) {
    try {
        compile(*program, Strings(options, options + count));
        return SUCCESS;
    } catch (const Failure& failure) {
        program->log = failure.log;
        return failure.code;
    }
}

API nvrtcGetProgramLogSize(Program* p, size_t* out) { return *out = p->log.size() + 1, SUCCESS; }
API nvrtcGetProgramLog(Program* p, char* out) { return strcpy(out, p->log.c_str()), SUCCESS; }
API nvrtcGetCUBINSize(Program* p, size_t* out) { return *out = p->cubin.size(), SUCCESS; }
API nvrtcGetCUBIN(Program* p, char* out) { return p->cubin.copy(out, string::npos), SUCCESS; }
API nvrtcGetPTXSize(Program* p, size_t* out) { return *out = p->ptx.size() + 1, SUCCESS; }
API nvrtcGetPTX(Program* p, char* out) { return strcpy(out, p->ptx.c_str()), SUCCESS; }
API nvrtcDestroyProgram(Program** p) { return delete *p, *p = nullptr, SUCCESS; }
