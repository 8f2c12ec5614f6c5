#pragma once

// A simulated card's memory: zeros that take no RAM until they are written.

#include "ggml.h"

#ifdef _WIN32

#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>

inline void * reserve_pages(size_t size) {
    void * base = VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    GGML_ASSERT(base != nullptr);
    return base;
}

inline void zero_pages(void * base, size_t size) {
    GGML_ASSERT(VirtualFree(base, size, MEM_DECOMMIT) && VirtualAlloc(base, size, MEM_COMMIT, PAGE_READWRITE));
}

inline void release_pages(void * base, size_t /*size*/) {
    VirtualFree(base, 0, MEM_RELEASE);
}

#else

#include <sys/mman.h>

inline void * map_pages(void * at, size_t size, int flags) {
    void * base = mmap(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
    GGML_ASSERT(base != MAP_FAILED);
    return base;
}

inline void * reserve_pages(size_t size) {
    return map_pages(nullptr, size, 0);
}

inline void zero_pages(void * base, size_t size) {
    map_pages(base, size, MAP_FIXED);
}

inline void release_pages(void * base, size_t size) {
    munmap(base, size);
}

#endif
