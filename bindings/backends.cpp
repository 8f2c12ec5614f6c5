#include "backends.h"

#include "ggml-backend.h"

#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>

namespace fs = std::filesystem;

// Higher is faster. 0 means that this processor lacks an instruction that the backend uses.
static int backend_score(const fs::path & library) {
    void * handle = dlopen(library.c_str(), RTLD_NOW);
    if (!handle) {
        throw std::runtime_error(dlerror());
    }
    const auto score_fn = reinterpret_cast<int (*)()>(dlsym(handle, "ggml_backend_score"));
    const int  score    = score_fn ? score_fn() : 1;
    dlclose(handle);
    return score;
}

// The choice of ggml_backend_load_all, which we cannot call because it would also load real cards.
static fs::path best_backend(const fs::path & lib_dir, const std::string & prefix) {
    fs::path best;
    int      best_score = 0;
    for (const auto & entry : fs::directory_iterator(lib_dir)) {
        if (entry.path().filename().string().rfind(prefix, 0) != 0) {
            continue;
        }
        if (const int score = backend_score(entry.path()); score > best_score) {
            best       = entry.path();
            best_score = score;
        }
    }
    if (best.empty()) {
        throw std::runtime_error("no " + prefix + " in " + lib_dir.string() + " runs on this processor");
    }
    return best;
}

void load_simulated_backends(const std::string & lib_dir) {
    while (ggml_backend_reg_count() > 0) {
        ggml_backend_unload(ggml_backend_reg_get(0));
    }
    // The cards come before the CPU, as real ones do: llama-server finds a projector's margin by that index.
    for (const char * prefix : { "libggml-sim", "libggml-cpu" }) {
        const fs::path library = best_backend(lib_dir, prefix);
        dlopen(library.c_str(), RTLD_NOW); // never closed: the CPU backend's threads outlive an unload
        if (!ggml_backend_load(library.c_str())) {
            throw std::runtime_error("cannot load " + library.string());
        }
    }
}
