# What the Windows zip holds besides llama.cpp, so that it runs by itself.

foreach(name libstdc++-6.dll libgcc_s_seh-1.dll libwinpthread-1.dll)
    execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=${name}
        OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    install(FILES "${path}" DESTINATION . COMPONENT fitcheck)
endforeach()

install(FILES
    "${OPENSSL_ROOT_DIR}/bin/libssl-3-x64.dll"
    "${OPENSSL_ROOT_DIR}/bin/libcrypto-3-x64.dll"
    "${OPENSSL_ROOT_DIR}/bin/vcruntime140.dll"
    DESTINATION . COMPONENT fitcheck)
install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" DESTINATION licenses RENAME LICENSE-fitcheck COMPONENT fitcheck)
