# Included after upstream's project(). Most of the tree is built with -O0, which is quick to compile.
function(fitcheck_optimize)
    if(WIN32)
        # Unoptimized, it has more symbols than a DLL can export.
        target_compile_options(llama-common PRIVATE -O1)
    else()
        # The tests spend their time here.
        target_compile_options(ggml-base PRIVATE -O2)
        target_compile_options(ggml-cpu PRIVATE -O2)
    endif()
endfunction()
cmake_language(DEFER CALL fitcheck_optimize)
