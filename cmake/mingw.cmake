# The toolchain that compiles for 64-bit Windows 10 and later on Linux.

set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)

find_program(CMAKE_C_COMPILER NAMES x86_64-w64-mingw32-gcc-posix x86_64-w64-mingw32-gcc)
find_program(CMAKE_CXX_COMPILER NAMES x86_64-w64-mingw32-g++-posix x86_64-w64-mingw32-g++)
if(NOT CMAKE_CXX_COMPILER)
    message(FATAL_ERROR "MinGW is missing. On Debian: apt-get install g++-mingw-w64-x86-64-posix")
endif()

# GCC spills AVX registers as if Windows aligned the stack to 32 bytes, which it does not (GCC bug 54412).
set(CMAKE_C_FLAGS_INIT "-D_WIN32_WINNT=0x0A00 -Wa,-mbig-obj -Wa,-muse-unaligned-vector-move")
set(CMAKE_CXX_FLAGS_INIT "${CMAKE_C_FLAGS_INIT}")
