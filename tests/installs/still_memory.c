// Preloaded, it answers for /proc/meminfo with the copy at COPY.

#include <fcntl.h>
#include <stdarg.h>
#include <string.h>

int open64(const char * path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    const int mode = va_arg(rest, int);
    va_end(rest);
    return openat(AT_FDCWD, strcmp(path, "/proc/meminfo") == 0 ? COPY : path, flags, mode);
}
