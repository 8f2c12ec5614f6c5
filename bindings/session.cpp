#include "session.h"

#include "loaded.h"
#include "sim_checks.h"
#include "trace.h"

#include "llama-context.h"
#include "llama-kv-cache.h"
#include "llama-model.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <string_view>

namespace {

size_t digest(const void * data, size_t size) {
    return std::hash<std::string_view>()({ static_cast<const char *>(data), size });
}

size_t mixed(size_t a, size_t b) { return (a ^ b) * 0x100000001B3; }

// Pairs of a token, as a digest of its position and owners, and some value.
using token_values = std::set<std::pair<size_t, size_t>>;

// Whether a token that is still there has another value.
bool any_changed(const token_values & before, const token_values & after) {
    return std::any_of(before.begin(), before.end(), [&](const auto & entry) {
        const auto found = after.lower_bound({ entry.first, 0 });
        return found != after.end() && found->first == entry.first && !after.count(entry);
    });
}

struct player {
    common_params & params;
    loaded          load{ params, true };

    std::map<int, std::vector<uint8_t>> saved = {}; // by sequence; -1 for the whole context
    uint32_t n_drawn = 0;

    llama_context  * ctx()    { return load.context.get(); }
    llama_memory_t   memory() { return llama_get_memory(ctx()); }
    auto             caches() { return llama_kv_lender::get_caches(memory()); }
    llama_kv_cache * cache()  { return caches().at(0); }
    llama_pos        length(int seq) { return llama_memory_seq_pos_max(memory(), seq) + 1; }

    sim_counters counters() {
        ggml_backend_dev_t dev = llama_model_get_device(load.model.get(), 0);
        void * read = dev ? ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(dev), "fitcheck_sim_counters") : nullptr;
        return read ? reinterpret_cast<sim_counters_fn>(read)(dev) : sim_counters{};
    }

    // Of the cache that forgets nothing. If all layers have a sliding window, of the longest sequence.
    uint32_t used_cells() {
        llama_pos longest = 0;
        for (uint32_t seq = 0; seq < llama_n_seq_max(ctx()); seq++) {
            longest = std::max(longest, length(seq));
        }
        const bool forgets = caches().size() == 1 && llama_model_n_swa(load.model.get()) > 0;
        return forgets ? longest : cache()->get_cells(0).get_used();
    }

    // Each token in the caches, with the index of its cell or else with a digest of its K and V.
    token_values tokens(bool with_contents) {
        token_values ret;
        for (llama_kv_cache * kv : caches()) {
            const llama_kv_cells & cells = kv->get_cells(0);
            std::vector<size_t> values(cells.used_max_p1());
            std::iota(values.begin(), values.end(), 0);
            if (with_contents) {
                llama_synchronize(ctx());
                std::fill(values.begin(), values.end(), 0);
                for (const ggml_tensor * t : llama_memory_get_tensors(kv)) {
                    std::vector<char> rows(values.size() * t->nb[1]);
                    ggml_backend_tensor_get(t, rows.data(), 0, rows.size());
                    for (size_t i = 0; i < values.size(); i++) {
                        values[i] = mixed(values[i], digest(&rows[i * t->nb[1]], t->nb[1]));
                    }
                }
            }
            for (uint32_t i = 0; i < values.size(); i++) {
                if (!cells.is_empty(i)) {
                    const size_t owners = std::hash<llama_kv_cells::seq_set_t>()(cells.seq_get_all(i));
                    ret.insert({ mixed(mixed(owners, cells.pos_get(i)), kv == cache()), values[i] });
                }
            }
        }
        return ret;
    }

    // The sequences take turns, so that their cells interleave.
    int decode(const std::vector<int> & counts, bool waits, common_json & logits) {
        const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(load.model.get()));

        // A model that has learnt its positions has none past those.
        const int64_t n_positions = load.model->pos_embd ? load.model->pos_embd->ne[1] : INT32_MAX;

        common_batch batch(ctx());
        std::vector<int> outputs;
        for (int i = 0; i < *std::max_element(counts.begin(), counts.end()); i++) {
            for (int seq = 0; seq < int(counts.size()); seq++) {
                if (i < counts[seq] && length(seq) + i < n_positions) {
                    n_drawn = n_drawn * 1664525 + 1013904223;
                    const bool is_output = waits && i == counts[seq] - 1;
                    const int  index     = batch.add((n_drawn >> 8) % n_vocab, length(seq) + i, seq, is_output);
                    outputs.insert(outputs.end(), is_output, index);
                }
            }
        }
        if (batch.size() == 0) {
            return 1;
        }
        const int status = llama_process(ctx(), LLAMA_PROCESS_TYPE_DECODE, batch.get());
        for (int index : status == 0 ? outputs : std::vector<int>()) {
            const float * row = llama_get_logits_ith(ctx(), index);
            logits.push_back(common_json(std::vector<float>(row, row + n_vocab)));
        }
        return status;
    }

    bool shift(int seq, double share) {
        const llama_pos first = length(seq) / 4;
        const llama_pos n     = llama_pos(length(seq) * share / 2);
        if (!llama_memory_can_shift(memory()) || n == 0 || !llama_memory_seq_rm(memory(), seq, first, first + n)) {
            return false;
        }
        llama_memory_seq_add(memory(), seq, first + n, -1, -n);
        return true;
    }

    void save(int seq, llama_state_seq_flags flags) {
        std::vector<uint8_t> & state = saved[seq];
        state.resize(seq < 0 ? llama_state_get_size(ctx()) : llama_state_seq_get_size_ext(ctx(), seq, flags));
        state.resize(seq < 0 ? llama_state_get_data(ctx(), state.data(), state.size())
                             : llama_state_seq_get_data_ext(ctx(), state.data(), state.size(), seq, flags));
    }

    bool restore(int seq, int target, double share, llama_state_seq_flags flags) {
        const std::vector<uint8_t> & state = saved[seq];
        const size_t size = state.size() * share;
        return size > 0 && (seq < 0 ? llama_state_set_data(ctx(), state.data(), size)
                                    : llama_state_seq_set_data_ext(ctx(), state.data(), size, target, flags)) > 0;
    }

    // A cache that views this one's cells, as that of Gemma 4's assistant does.
    void share() {
        llama_kv_cache(*load.model, true, load.model->hparams, GGML_TYPE_F16, GGML_TYPE_F16, false, true, true, cache()->get_size(), 1,
            0, LLAMA_SWA_TYPE_NONE, cache(), [](int32_t) { return false; }, nullptr, nullptr);
    }

    // Returns 0 if the step succeeded.
    int take(const common_json & step, common_json & result) {
        const std::string action = step.at("action");
        const int    seq    = step.value("sequence", 0);
        const int    target = step.value("target", 0);
        const double part   = step.value("share", 1.0);
        const auto   flags  = step.value("on_device", false) ? LLAMA_STATE_SEQ_FLAGS_ON_DEVICE : LLAMA_STATE_SEQ_FLAGS_NONE;

        if (action == "decode") {
            return decode(step.at("tokens").get<std::vector<int>>(), step.value("waits", true), result["logits"]);
        } else if (action == "remove") {
            return !llama_memory_seq_rm(memory(), seq, llama_pos(length(seq) * (1 - part)), -1);
        } else if (action == "copy") {
            llama_memory_seq_rm(memory(), target, -1, -1);
            llama_memory_seq_cp(memory(), seq, target, -1, -1);
        } else if (action == "shift") {
            return !shift(seq, part);
        } else if (action == "drop") {
            llama_memory_seq_add(memory(), seq, 0, -1, -llama_pos(length(seq) * part));
        } else if (step.contains("path")) {
            const std::string path = step.at("path");
            size_t n_tokens = 0;
            return !(action == "save" ? llama_state_save_file(ctx(), path.c_str(), nullptr, 0)
                                      : llama_state_load_file(ctx(), path.c_str(), nullptr, 0, &n_tokens));
        } else if (action == "save") {
            save(seq, flags);
            result["state_digest"] = digest(saved[seq].data(), saved[seq].size());
        } else if (action == "restore") {
            return !restore(seq, target, part, flags);
        } else if (action == "clear") {
            llama_memory_clear(memory(), true);
        } else if (action == "trace") {
            result["trace"] = trace(ctx(), 1);
        } else if (action == "share") {
            share();
        } else if (action == "replace") {
            load.context = loaded::create(load.model.get(), common_context_params_to_llama(params));
        } else {
            throw std::invalid_argument("no such action: " + action);
        }
        return 0;
    }

    common_json observe(const common_json & step) {
        // Reading the cache waits for the card, which a step that does not wait must not do.
        const bool is_decode = step.at("action") == "decode";
        const bool reads     = is_decode && step.value("waits", true) && !is_running && !cache()->get_has_shift();

        const auto contents_before = reads ? tokens(true) : token_values();
        const auto cells_before    = tokens(false);
        const auto before          = counters();

        common_json result = { { "logits", common_json::array() } };
        result["status"] = take(step, result);
        is_running = !step.value("waits", true);

        const auto after       = counters();
        const auto cells_after = tokens(false);

        size_t layout = 0, present = 0;
        for (const auto & [token, index] : cells_after) {
            layout  = mixed(mixed(layout, token), index);
            present = mixed(present, token);
        }
        const llama_perf_context_data perf = llama_perf_context(ctx());

        result["capacity"]       = cache()->get_capacity();
        result["used_cells"]     = used_cells();
        result["layout_digest"]  = layout;
        result["tokens_digest"]  = present;
        result["moved_cells"]    = is_decode && any_changed(cells_before, cells_after);
        result["kept_cells"]     = !reads || !any_changed(contents_before, tokens(true));
        result["counted_tokens"] = perf.n_p_eval + perf.n_eval;
        result["allocations"]    = after.allocations - before.allocations;
        result["bus_bytes"]      = after.uploaded_bytes + after.downloaded_bytes - before.uploaded_bytes - before.downloaded_bytes;
        result["copied_bytes"]   = after.copied_bytes - before.copied_bytes;
        return result;
    }

    bool is_running = false;
};

} // namespace

common_json play(const arguments & args, const std::string & steps) {
    setup  s(args, true);
    player p{ s.params };
    if (p.caches().empty()) {
        throw std::invalid_argument("this model has no KV cache that could lend");
    }
    if (!s.params.lora_adapters.empty()) {
        s.params.lora_adapters[0].ptr = llama_adapter_lora_init(p.load.model.get(), s.params.lora_adapters[0].path.c_str());
        common_set_adapter_lora(p.ctx(), s.params.lora_adapters);
    }

    common_json ret = { { "lending", describe_lending(p.load) }, { "steps", common_json::array() } };
    const common_json parsed = common_json::parse(steps);
    for (size_t i = 0; i < parsed.size(); i++) {
        ret["steps"].push_back(p.observe(parsed[i]));
    }
    ret["peak_bytes"] = p.counters().peak_bytes;
    return ret;
}
