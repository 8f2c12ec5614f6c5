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

# A conda package's licence stays where the package was unpacked.
foreach(package openssl vc14_runtime)
    file(GLOB record "${OPENSSL_ROOT_DIR}/../conda-meta/${package}-*.json")
    file(READ "${record}" record)
    string(JSON unpacked GET "${record}" extracted_package_dir)
    install(DIRECTORY "${unpacked}/info/licenses/" DESTINATION licenses/${package} COMPONENT fitcheck)
endforeach()
foreach(package gcc-mingw-w64-base mingw-w64-common)
    install(FILES /usr/share/doc/${package}/copyright DESTINATION licenses/${package} COMPONENT fitcheck OPTIONAL)
endforeach()
install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" DESTINATION licenses RENAME LICENSE-fitcheck COMPONENT fitcheck)
