// cuDNN: attention, from its interface of graphs. NVIDIA's own library checks each descriptor up to
// the graph, and the heuristics and the plan are simulated.
#include <cmath>
#include <map>

namespace {

using Descriptor = cudnnBackendDescriptor_t;

struct Described {
    cudnnBackendDescriptorType_t kind;
    std::map<int, std::vector<int64_t>> attributes;

    bool is_real() const {
        return kind != CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR && kind != CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
    }
    int64_t number(int name) const { return attributes.at(name).at(0); }
    const Described& part(int name) const;
};

auto& described = *new std::map<Descriptor, Described>;

const Described& Described::part(int name) const { return described.at(Descriptor(number(name))); }

constexpr int64_t ATTENTION_WORKSPACE = 256;

// Queries, keys, values, outputs and logarithms of totals, each of examples, heads and positions.
void attend(const Array (&arrays)[5], float scale, float hidden, bool is_causal) {
    auto q = arrays[0].read(), k = arrays[1].read(), v = arrays[2].read();
    size_t heads = arrays[0].shape[1], queries = arrays[0].shape[2], width = arrays[0].shape[3];
    size_t shared = arrays[1].shape[1], keys = arrays[1].shape[2], columns = arrays[2].shape[3];
    std::vector<float> outputs, logarithms;
    for (size_t row = 0; row < arrays[4].count(); row++) {
        size_t head = row / queries, first = (head / heads * shared + head % heads / (heads / shared)) * keys;
        std::vector<double> scores(keys), sums(columns);
        for (size_t key = 0; key < keys; key++) {
            for (size_t i = 0; i < width; i++) scores[key] += scale * q[row * width + i] * k[(first + key) * width + i];
            if (is_causal && key > row % queries) scores[key] = hidden;
        }
        double peak = *std::max_element(scores.begin(), scores.end()), total = 0;
        for (size_t key = 0; key < keys; key++) {
            double odds = std::exp(scores[key] - peak);
            total += odds;
            for (size_t i = 0; i < columns; i++) sums[i] += odds * v[(first + key) * columns + i];
        }
        for (double sum : sums) outputs.push_back(sum / total + is_wrong("cudnn"));
        logarithms.push_back(peak + std::log(total));
    }
    arrays[3].write(outputs), arrays[4].write(logarithms);
}

}  // namespace

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind, Descriptor* out) {
    SERVE({ created(out, REAL(cudnnBackendCreateDescriptor)(kind, out)), described[*out] = {kind, {}}; });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(Descriptor it) {
    SERVE({ destroy(it, REAL(cudnnBackendDestroyDescriptor)), described.erase(it); });
}

cudnnStatus_t cudnnBackendSetAttribute(Descriptor it, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* values) {
    SERVE({
        bool is_enum = type == CUDNN_TYPE_DATA_TYPE || type == CUDNN_TYPE_POINTWISE_MODE || type == CUDNN_TYPE_HEUR_MODE;
        size_t size = type == CUDNN_TYPE_BOOLEAN ? 1 : is_enum ? 4 : 8;
        auto& kept = described.at(alive(it)).attributes[name] = std::vector<int64_t>(count);
        for (int64_t i = 0; i < count; i++) memcpy(&kept[i], (const char*)values + i * size, size);
        if (type == CUDNN_TYPE_HANDLE) session(Handle(kept[0]));
        else if (described[it].is_real()) real_accepts(REAL(cudnnBackendSetAttribute)(it, name, type, count, values));
    });
}

cudnnStatus_t cudnnBackendFinalize(Descriptor it) {
    SERVE({ if (described.at(alive(it)).is_real()) real_accepts(REAL(cudnnBackendFinalize)(it)); });
}

cudnnStatus_t cudnnBackendGetAttribute(Descriptor it, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t room, int64_t* count, void* values) {
    SERVE({
        valid_if(room > 0, "there is no room for the attribute");
        *count = 1;
        if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) return void(*(int64_t*)values = ATTENTION_WORKSPACE);
        valid_if(name == CUDNN_ATTR_ENGINEHEUR_RESULTS, "the attribute is not simulated");
        supported_if(!heuristics_are("unsupported"), "no engine takes the graph");
        *count = !heuristics_are("empty");
        described.at(alive(*(Descriptor*)values)).attributes = described.at(alive(it)).attributes;
    });
}

cudnnStatus_t cudnnBackendExecute(Handle handle, Descriptor plan, Descriptor given) {
    SERVE({
        const Described& pack = described.at(alive(given));
        const Described& op = described.at(alive(plan)).part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
            .part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH).part(CUDNN_ATTR_OPERATIONGRAPH_OPS);
        auto pointer = [&](const Described& tensor) {
            auto& ids = pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
            auto found = std::find(ids.begin(), ids.end(), tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID));
            valid_if(found != ids.end(), "a tensor has no pointer");
            return (void*)pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(found - ids.begin());
        };
        Workspace workspace((void*)pack.number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE), ATTENTION_WORKSPACE,
                            ATTENTION_WORKSPACE, WORKSPACE_ALIGNMENT);
        std::vector<Access> accesses = {workspace.access()};
        Array arrays[5];
        for (int at = 0; at < 5; at++) {
            const Described& tensor = op.part(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC + at);
            int64_t type = tensor.number(CUDNN_ATTR_TENSOR_DATA_TYPE);
            valid_if((type == CUDNN_DATA_FLOAT) == (at == 4), "only the statistics are float32");
            arrays[at].type = at == 4 ? Number::Float32 : type == CUDNN_DATA_HALF ? Number::Float16 : Number::BFloat16;
            std::copy_n(tensor.attributes.at(CUDNN_ATTR_TENSOR_DIMENSIONS).begin(), 4, arrays[at].shape);
            std::copy_n(tensor.attributes.at(CUDNN_ATTR_TENSOR_STRIDES).begin(), 4, arrays[at].strides);
            valid_if(is_aligned(pointer(tensor), tensor.number(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)), "a tensor is misaligned");
            arrays[at].place(pointer(tensor));
            accesses.push_back(arrays[at].access(at >= 3));
        }
        float scale = scalar(pointer(op.part(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC))), hidden = 0;
        bool is_causal = op.attributes.count(CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH);
        if (is_causal) {
            auto& mask = op.part(CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH).part(CUDNN_ATTR_OPERATIONGRAPH_OPS);
            valid_if(mask.number(CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_COMPARISON_MODE) == CUDNN_POINTWISE_CMP_GE,
                     "only the causal mask is simulated");
            hidden = scalar(pointer(mask.part(CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_BDESC)));
        }
        call.submit(session(handle).stream, accesses, [=] { attend(arrays, scale, hidden, is_causal), workspace.spoil(); });
    });
}
