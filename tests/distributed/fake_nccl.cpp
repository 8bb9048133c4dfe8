// A simulated NCCL for the simulated driver. NVIDIA's header declares it, so the signatures and
// constants are the real ones. Ranks exchange files in the folder FAKE_NCCL_FOLDER.
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <iterator>

#include "work.h"

using cudaStream_t = Stream*;
using cudaEvent_t = struct Event*;
#include "nccl.h"

API cuStreamSynchronize(Stream* stream);

struct ncclComm {
    Context* context;
    int ranks, rank, calls;
};

using Parts = std::vector<std::string>;

static ncclResult_t refuse(const char* reason) {
    fprintf(stderr, "fake NCCL: %s\n", reason);
    return ncclInvalidUsage;
}

static void note(const char* function) {
    fake_cuda_library_note((std::string("{\"function\": \"") + function + "\"}").c_str());
}

static Parts exchange(ncclComm* comm, const std::string& own) {
    auto stem = text_setting("FAKE_NCCL_FOLDER") + "/" + std::to_string(comm->calls++) + "-";
    auto path = stem + std::to_string(comm->rank);
    std::ofstream(path + ".tmp", std::ios::binary) << own;
    rename((path + ".tmp").c_str(), path.c_str());
    Parts parts;
    for (int rank = 0; rank < comm->ranks; rank++) {
        while (access((stem + std::to_string(rank)).c_str(), F_OK)) usleep(1000);
        std::ifstream file(stem + std::to_string(rank), std::ios::binary);
        parts.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    }
    return parts;
}

// The driver checks the addresses, the stream, and that no other stream races for the memory.
static ncclResult_t collective(const char* name, const void* from, size_t read, void* to,
                               size_t written, ncclComm* comm, Stream* stream,
                               std::function<std::string(Parts)> combine) {
    Context* context;
    if (fake_cuda_library_context(&context, false) || context != comm->context)
        return refuse("the communicator's context is not current");
    auto source = static_cast<const char*>(from);
    auto run = [=] { combine(exchange(comm, {source, read})).copy((char*)to, written); };
    Work work = {KERNEL_NODE, name, {{source, read, false}, {(char*)to, written, true}}, run};
    bool captured;
    if (fake_cuda_library_submit(stream, &work, &captured) || captured)
        return refuse("the driver refused the work, or captured it");
    note(name);
    // The simulated card works only while its host waits, and the other ranks need this now.
    return cuStreamSynchronize(stream) ? ncclUnhandledCudaError : ncclSuccess;
}

template <class T> static std::string added(Parts parts) {
    auto total = reinterpret_cast<T*>(parts[0].data());
    for (size_t rank = 1; rank < parts.size(); rank++)
        for (size_t i = 0; i < parts[0].size() / sizeof(T); i++)
            total[i] += reinterpret_cast<const T*>(parts[rank].data())[i];
    return parts[0];
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    // With zeros inside, as a socket's address has.
    for (int i = 0; i < NCCL_UNIQUE_ID_BYTES; i++) id->internal[i] = i % 7;
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* out, int ranks, ncclUniqueId id, int rank) {
    for (int i = 0; i < NCCL_UNIQUE_ID_BYTES; i++)
        if (id.internal[i] != i % 7) return refuse("the id is not rank 0's");
    Context* context;
    if (fake_cuda_library_context(&context, true)) return refuse("no context is current");
    if (setting("FAKE_NCCL_FAILING_RANK", ranks) == size_t(rank)) return ncclInvalidUsage;
    *out = new ncclComm{context, ranks, rank, 0};
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    printf("destroyed rank %d\n", comm->rank);
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    auto add = type == ncclFloat32                       ? added<float>
               : type == ncclFloat64                     ? added<double>
               : type == ncclInt64 || type == ncclUint64 ? added<uint64_t>
                                                         : nullptr;
    if (!add || op != ncclSum) return refuse("this type or operation is not simulated");
    size_t size = count * (type == ncclFloat32 ? 4 : 8);
    return collective(__func__, from, size, to, size, comm, stream, add);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    if (type != ncclUint8) return refuse("only bytes are simulated");
    auto pick = [root](Parts parts) { return parts.at(root); };
    return collective(__func__, from, count, to, count, comm, stream, pick);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    if (type != ncclUint8) return refuse("only bytes are simulated");
    auto join = [](Parts parts) {
        std::string all;
        for (auto& part : parts) all += part;
        return all;
    };
    return collective(__func__, from, count, to, count * comm->ranks, comm, stream, join);
}

const char* ncclGetErrorString(ncclResult_t) { return "invalid usage"; }
const char* ncclGetLastError(ncclComm_t) { return "Duplicate GPU detected"; }
