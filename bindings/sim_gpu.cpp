// A ggml backend that poses as graphics cards, so that llama.cpp's real loader, scheduler and
// allocator can run without one. FITCHECK_SIM_CARDS holds a line for each card: see sim_reg().

#include "sim_checks.h"
#include "sim_pages.h"

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <random>
#include <sstream>
#include <string>
#include <vector>

namespace {

constexpr int64_t OFFLOAD_MIN_BATCH = 32;  // these three are CUDA's
constexpr int64_t ROW_PADDING       = 512;
constexpr size_t  ALIGNMENT         = 128;

constexpr size_t VULKAN_ALIGNMENT = 64;
constexpr size_t MAX_POISON_BYTES = 64 << 20; // a larger buffer is left untouched, and takes no RAM

struct card {
    std::string name;
    std::string description;
    std::string kind; // discrete, vulkan, igpu, metal or rpc
    size_t      size      = 0;
    bool        idle      = false;
    size_t      unplanned = 0; // taken at the first large batch, as a driver does
    size_t      max_block = 0; // of one buffer; 0 for no limit

    std::atomic<size_t> used{0};
    sim_counters        counters{};

    ggml_backend_device      device{};
    ggml_backend_buffer_type buft{};
    ggml_backend_buffer_type host_buft{};

    bool take(size_t bytes) {
        if (bytes > size - used) {
            GGML_LOG_ERROR("%s: out of memory: %zu bytes requested, %zu free\n", name.c_str(), bytes, size - used);
            return false;
        }
        counters.allocations += bytes > 0 ? 1 : 0;
        counters.peak_bytes   = used == 0 ? bytes : std::max<size_t>(counters.peak_bytes, used + bytes);
        used += bytes;
        return true;
    }
};

std::deque<card> cards;

card & card_of(ggml_backend_dev_t dev)          { return *static_cast<card *>(dev->context); }
card & card_of(ggml_backend_buffer_type_t buft) { return card_of(buft->device); }
card & card_of(ggml_backend_buffer_t buffer)    { return card_of(buffer->buft); }

ggml_backend_dev_t cpu_device() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

// An idle card has computed nothing, yet the host must get values that take their usual time:
// no zeros, denormals or NaNs, and experts that differ from token to token.
void make_up_result(const ggml_tensor * tensor, void * data, size_t size) {
    static const auto noise = [] {
        std::minstd_rand rng;
        std::normal_distribution<float> normal;
        std::pair<std::vector<float>, std::vector<ggml_fp16_t>> ret;
        for (int i = 0; i < 1 << 14; i++) {
            ret.first.push_back(normal(rng));
            ret.second.push_back(ggml_fp32_to_fp16(ret.first.back()));
        }
        return ret;
    }();
    auto repeat = [&](const auto & values) {
        const size_t n_bytes = values.size()*sizeof(values[0]);
        for (size_t done = 0; done < size; done += n_bytes) {
            memcpy(static_cast<char *>(data) + done, values.data(), std::min(n_bytes, size - done));
        }
    };

    const ggml_tensor * root = tensor->view_src ? tensor->view_src : tensor;
    if (tensor->type == GGML_TYPE_F32) {
        repeat(noise.first);
    } else if (tensor->type == GGML_TYPE_F16) {
        repeat(noise.second);
    } else if (root->op == GGML_OP_ARGSORT || root->op == GGML_OP_TOP_K) {
        static std::minstd_rand rng;
        const int64_t n_choices = root->src[0]->ne[0];
        for (size_t i = 0, first = 0; i < size/sizeof(int32_t); i++) {
            first = i % root->ne[0] == 0 ? rng() : first;
            static_cast<int32_t *>(data)[i] = (first + i) % n_choices;
        }
    } else {
        memset(data, 0, size);
    }
}

void fill(ggml_backend_buffer_t buffer, ggml_tensor * tensor, uint8_t value, size_t offset, size_t size) {
    sim_check_write(buffer, tensor, offset, size);
    card_of(buffer).counters.fills++;
    if (!card_of(buffer).idle) {
        memset(static_cast<char *>(tensor->data) + offset, value, size);
    }
}

bool copy(ggml_backend_buffer_t buffer, const ggml_tensor * const * srcs, ggml_tensor * const * dsts, size_t n) {
    if (std::any_of(srcs, srcs + n, [&](const ggml_tensor * src) { return !src->buffer || src->buffer->buft != buffer->buft; })) {
        return false;
    }
    sim_check_copies(srcs, dsts, n);
    card_of(buffer).counters.copy_batches++;
    for (size_t i = 0; i < n; i++) {
        card_of(buffer).counters.copied_bytes += sim_lends(buffer) ? ggml_nbytes(srcs[i]) : 0;
        if (!card_of(buffer).idle) {
            memcpy(dsts[i]->data, srcs[i]->data, ggml_nbytes(srcs[i]));
        }
    }
    return true;
}

ggml_backend_buffer_t wrap(ggml_backend_buffer_type_t buft, void * base, size_t size, bool is_foreign) {
    ggml_backend_buffer_i iface{};
    iface.get_base      = [](ggml_backend_buffer_t buffer) -> void * { return sim_buffer_of(buffer).base; };
    iface.memset_tensor = fill;
    iface.cpy_tensor_n  = copy;
    iface.cpy_tensor    = [](ggml_backend_buffer_t buffer, const ggml_tensor * src, ggml_tensor * dst) { return copy(buffer, &src, &dst, 1); };
    iface.init_tensor   = [](ggml_backend_buffer_t buffer, ggml_tensor * tensor) {
        sim_check_init(buffer, tensor);
        const size_t padding = tensor->view_src ? 0 : ggml_backend_buffer_get_alloc_size(buffer, tensor) - ggml_nbytes(tensor);
        if (padding > 0 && buffer->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE) {
            fill(buffer, tensor, 0, ggml_nbytes(tensor), padding);
        }
        return GGML_STATUS_SUCCESS;
    };
    iface.set_tensor = [](ggml_backend_buffer_t buffer, ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
        sim_check_upload(buffer, tensor, offset, size);
        card_of(buffer).counters.bus_bytes      += size;
        card_of(buffer).counters.uploaded_bytes += sim_lends(buffer) ? size : 0;
        if (!card_of(buffer).idle) {
            memcpy(static_cast<char *>(tensor->data) + offset, data, size);
        }
    };
    iface.get_tensor = [](ggml_backend_buffer_t buffer, const ggml_tensor * tensor, void * data, size_t offset, size_t size) {
        sim_check_read(buffer, tensor);
        card_of(buffer).counters.bus_bytes += size;
        if (card_of(buffer).idle) {
            make_up_result(tensor, data, size);
        } else {
            memcpy(data, static_cast<const char *>(tensor->data) + offset, size);
        }
    };
    iface.clear = [](ggml_backend_buffer_t buffer, uint8_t value) {
        sim_buffer & b = sim_buffer_of(buffer);
        b.weights.clear();
        if (value == 0) {
            zero_pages(b.base, buffer->size);
        } else if (!b.idle) {
            memset(b.base, value, buffer->size);
        }
    };
    iface.free_buffer = [](ggml_backend_buffer_t buffer) {
        sim_freed(buffer);
        if (!sim_buffer_of(buffer).is_foreign) {
            release_pages(sim_buffer_of(buffer).base, buffer->size);
            card_of(buffer).used -= buffer->size;
        }
        delete &sim_buffer_of(buffer);
    };
    return ggml_backend_buffer_init(buft, iface, new sim_buffer{ static_cast<char *>(base), card_of(buft).idle, is_foreign }, size);
}

ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t buft, size_t size) {
    if (!card_of(buft).take(size)) {
        return nullptr;
    }
    void * base = reserve_pages(size);
    if (!card_of(buft).idle && size <= MAX_POISON_BYTES) {
        memset(base, 0xFF, size); // NaN in every type: a real card's fresh memory is not zero
    }
    return wrap(buft, base, size, false);
}

// CUDA pads quantized rows, and gives flash attention room for an f16 copy of a quantized cache.
size_t alloc_size(ggml_backend_buffer_type_t, const ggml_tensor * tensor) {
    size_t size = ggml_nbytes(tensor);
    if (ggml_is_quantized(tensor->type) && tensor->ne[0] % ROW_PADDING != 0) {
        size += ggml_row_size(tensor->type, ROW_PADDING - tensor->ne[0] % ROW_PADDING);
    }
    if (tensor->op == GGML_OP_FLASH_ATTN_EXT) {
        for (const ggml_tensor * cache : { tensor->src[1], tensor->src[2] }) {
            if (cache->type != GGML_TYPE_F16) {
                size = GGML_PAD(size, ALIGNMENT) + ggml_nelements(cache)*sizeof(ggml_fp16_t);
            }
        }
    }
    return size;
}

int64_t batch_size(const ggml_tensor * op) {
    switch (op->op) {
        case GGML_OP_GET_ROWS:   return 0;
        case GGML_OP_MUL_MAT:    return op->ne[1];
        case GGML_OP_MUL_MAT_ID:
        case GGML_OP_ROPE:       return op->ne[2];
        default:                 return ggml_nrows(op);
    }
}

// The card can do what the CPU can. That backend refuses some foreign buffers, so hide them.
bool supports_op(ggml_backend_dev_t, const ggml_tensor * op) {
    ggml_tensor bare = *op;
    ggml_tensor sources[GGML_MAX_SRC];
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (op->src[i]) {
            sources[i]        = *op->src[i];
            sources[i].buffer = nullptr;
            bare.src[i]       = &sources[i];
        }
    }
    return ggml_backend_dev_supports_op(cpu_device(), &bare);
}

struct stream {
    ggml_backend_t cpu;
    sim_stream     checks = {};
};

stream & stream_of(ggml_backend_t backend) { return *static_cast<stream *>(backend->context); }

ggml_status graph_compute(ggml_backend_t backend, ggml_cgraph * graph) {
    card & c = card_of(backend->device);
    auto is_large = [](const ggml_tensor * node) { return node->op == GGML_OP_MUL_MAT && batch_size(node) >= OFFLOAD_MIN_BATCH; };
    if (c.unplanned > 0 && std::any_of(graph->nodes, graph->nodes + graph->n_nodes, is_large)) {
        if (!c.take(c.unplanned)) {
            GGML_ABORT("out of memory");
        }
        c.unplanned = 0;
    }
    stream & s = stream_of(backend);
    s.checks.before(backend, graph);
    const ggml_status status = c.idle ? GGML_STATUS_SUCCESS : ggml_backend_graph_compute(s.cpu, graph);
    s.checks.after(backend, graph);
    return status;
}

ggml_backend_t init_backend(ggml_backend_dev_t dev, const char *) {
    static ggml_guid guid = { 'f', 'i', 't', 'c', 'h', 'e', 'c', 'k', '-', 's', 'i', 'm', '-', 'g', 'p', 'u' };

    ggml_backend_i iface{};
    iface.get_name      = [](ggml_backend_t backend) { return card_of(backend->device).name.c_str(); };
    iface.graph_compute = graph_compute;
    iface.synchronize   = sim_synchronized;
    iface.free          = [](ggml_backend_t backend) {
        sim_synchronized(backend);
        ggml_backend_free(stream_of(backend).cpu);
        delete &stream_of(backend);
        delete backend;
    };
    return new ggml_backend{ &guid, iface, dev, new stream{ ggml_backend_dev_init(cpu_device(), nullptr) } };
}

void set_n_threads(ggml_backend_t backend, int n_threads) {
    void * set = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu_device()), "ggml_backend_set_n_threads");
    reinterpret_cast<ggml_backend_set_n_threads_t>(set)(stream_of(backend).cpu, n_threads);
}

void * proc_address(ggml_backend_reg_t, const char * name) {
    // The other kinds stand for backends that lending does not know.
    bool (*has_plain_tensors)(ggml_backend_dev_t) = [](ggml_backend_dev_t dev) { return card_of(dev).kind != "metal" && card_of(dev).kind != "rpc"; };
    bool (*pins_weights)(ggml_backend_dev_t) = [](ggml_backend_dev_t dev) { // as CUDA does, unless it stands in for another backend's card
        const card & c = card_of(dev);
        return c.kind == "discrete" && (c.name.rfind("SIM", 0) == 0 || c.name.rfind("CUDA", 0) == 0);
    };
    sim_counters_fn counters = [](ggml_backend_dev_t dev) { return card_of(dev).counters; };

    const std::map<std::string, void *> functions = {
        { "ggml_backend_set_n_threads",         reinterpret_cast<void *>(set_n_threads) },
        { "ggml_backend_dev_has_plain_tensors", reinterpret_cast<void *>(has_plain_tensors) },
        { "ggml_backend_dev_pins_weights",      reinterpret_cast<void *>(pins_weights) },
        { "fitcheck_sim_counters",              reinterpret_cast<void *>(counters) },
    };
    return functions.count(name) ? functions.at(name) : nullptr;
}

void describe_buffer_types(card & c) {
    c.buft.device               = &c.device;
    c.buft.iface.get_name       = [](ggml_backend_buffer_type_t buft) { return card_of(buft).name.c_str(); };
    c.buft.iface.get_alignment  = [](ggml_backend_buffer_type_t buft) { return card_of(buft).kind == "vulkan" ? VULKAN_ALIGNMENT : ALIGNMENT; };
    c.buft.iface.get_max_size   = [](ggml_backend_buffer_type_t buft) { return card_of(buft).max_block ? card_of(buft).max_block : SIZE_MAX; };
    c.buft.iface.alloc_buffer   = alloc_buffer;
    c.buft.iface.get_alloc_size = c.kind == "vulkan" ? nullptr : alloc_size;

    c.host_buft                    = *ggml_backend_cpu_buffer_type();
    c.host_buft.device             = &c.device;
    c.host_buft.iface.get_name     = [](ggml_backend_buffer_type_t) { return "SIM_Host"; };
    c.host_buft.iface.alloc_buffer = [](ggml_backend_buffer_type_t buft, size_t size) {
        ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
        const char * limit = getenv("FITCHECK_SIM_MAX_PINNED_BYTES"); // where CUDA cannot pin, it returns pageable memory
        if (buffer && (!limit || size <= std::stoull(limit))) {
            buffer->buft = buft;
        }
        return buffer;
    };
}

void describe_device(card & c, ggml_backend_reg_t reg) {
    ggml_backend_device_i iface{};
    iface.get_name        = [](ggml_backend_dev_t dev) { return card_of(dev).name.c_str(); };
    iface.get_description = [](ggml_backend_dev_t dev) { return card_of(dev).description.c_str(); };
    iface.get_buffer_type = [](ggml_backend_dev_t dev) { return &card_of(dev).buft; };
    iface.supports_buft   = [](ggml_backend_dev_t dev, ggml_backend_buffer_type_t buft) { return buft == &card_of(dev).buft; };
    iface.supports_op     = supports_op;
    iface.init_backend    = init_backend;
    iface.get_type        = [](ggml_backend_dev_t dev) {
        return card_of(dev).kind == "igpu" ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU;
    };
    iface.get_memory = [](ggml_backend_dev_t dev, size_t * free, size_t * total) {
        *total = card_of(dev).size;
        *free  = card_of(dev).size - card_of(dev).used;
    };
    iface.get_props = [](ggml_backend_dev_t dev, ggml_backend_dev_props * props) {
        props->name        = ggml_backend_dev_name(dev);
        props->description = ggml_backend_dev_description(dev);
        props->type        = ggml_backend_dev_type(dev);
        ggml_backend_dev_memory(dev, &props->memory_free, &props->memory_total);
        props->caps.async                = true; // with events, this makes several cards reserve for pipelining
        props->caps.events               = true;
        props->caps.mmap_support         = true;
        props->caps.host_buffer          = dev->iface.get_host_buffer_type != nullptr;
        props->caps.buffer_from_host_ptr = dev->iface.buffer_from_host_ptr != nullptr;
    };
    if (c.kind != "rpc") {
        iface.offload_op = [](ggml_backend_dev_t, const ggml_tensor * op) { return batch_size(op) >= OFFLOAD_MIN_BATCH; };
    }
    if (c.kind == "discrete" || c.kind == "vulkan" || c.kind == "igpu") {
        iface.get_host_buffer_type = [](ggml_backend_dev_t dev) { return &card_of(dev).host_buft; };
    }
    if (c.kind == "metal") {
        c.buft.iface.get_alloc_size = nullptr; // the weights stay as the file lays them out
        iface.buffer_from_host_ptr  = [](ggml_backend_dev_t dev, void * ptr, size_t size, size_t) {
            return wrap(&card_of(dev).buft, ptr, size, true);
        };
    }
    c.device = { iface, reg, &c };
}

// Reads the cards anew each time the backend is loaded.
ggml_backend_reg_t sim_reg() {
    static ggml_backend_reg reg = { GGML_BACKEND_API_VERSION, {
        /* .get_name         = */ [](ggml_backend_reg_t) { return "SIM"; },
        /* .get_device_count = */ [](ggml_backend_reg_t) { return cards.size(); },
        /* .get_device       = */ [](ggml_backend_reg_t, size_t index) { return &cards[index].device; },
        /* .get_proc_address = */ proc_address,
    }, nullptr };

    cards.clear();
    const char * spec = getenv("FITCHECK_SIM_CARDS");
    std::istringstream specs(spec ? spec : "");
    for (std::string line; std::getline(specs, line);) {
        card & c = cards.emplace_back();
        std::istringstream fields(line);
        fields >> c.size >> c.kind >> c.idle >> c.unplanned >> c.max_block >> c.name >> std::ws;
        if (!std::getline(fields, c.description)) {
            GGML_ABORT("FITCHECK_SIM_CARDS: expected 'BYTES KIND IDLE UNPLANNED_BYTES MAX_BUFFER_BYTES NAME DESCRIPTION', got '%s'", line.c_str());
        }
        c.counters.is_idle = c.idle;
        describe_buffer_types(c);
        describe_device(c, &reg);
    }
    return &reg;
}

} // namespace

GGML_BACKEND_DL_IMPL(sim_reg)
