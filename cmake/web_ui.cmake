# Builds llama-server's web UI from llama.cpp's source, where llama.cpp looks for a finished one.
# llama.cpp could do this itself, but only with the Node on PATH, and again for every build folder.

set(UI_SOURCE "${LLAMA_DIR}/ui/apps/chat")

function(find_node_folder result)
    find_program(node node NO_CACHE)
    find_program(npm npm NO_CACHE)
    if(node AND npm)
        execute_process(COMMAND "${node}" --print process.versions.node OUTPUT_VARIABLE version)
    endif()
    if(version VERSION_GREATER_EQUAL 22.17)
        cmake_path(GET node PARENT_PATH folder)
    else()
        execute_process(COMMAND "${PROJECT_SOURCE_DIR}/scripts/fetch-tools" node
            OUTPUT_VARIABLE prefix OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
        if(NOT failed)
            set(folder "${prefix}/bin")
        endif()
    endif()
    set(${result} "${folder}" PARENT_SCOPE)
endfunction()

function(digest_of_ui result)
    file(GLOB_RECURSE files "${LLAMA_DIR}/ui/*")
    foreach(file IN LISTS files)
        file(SHA256 "${file}" file_digest)
        string(SHA256 digest "${digest}${file_digest}")
    endforeach()
    string(SUBSTRING "${digest}" 0 12 digest)
    set(${result} ${digest} PARENT_SCOPE)
endfunction()

# Of every package, since the bundle does not tell which of them it holds.
function(collect_licences packages destination)
    file(GLOB licences RELATIVE "${packages}" "${packages}/*/[Ll][Ii][Cc][Ee][Nn]*" "${packages}/@*/*/[Ll][Ii][Cc][Ee][Nn]*")
    foreach(licence IN LISTS licences)
        if(NOT IS_DIRECTORY "${packages}/${licence}")
            file(READ "${packages}/${licence}" text)
            file(APPEND "${destination}" "===== ${licence}\n${text}\n")
        endif()
    endforeach()
endfunction()

# `npm ci` takes only the versions and hashes in llama.cpp's lock file. That leaves out optional peers,
# which Node 22's own npm would insist on.
function(build_ui node_folder destination)
    announce("building the web UI, which takes about 2 minutes")
    set(work "${CMAKE_BINARY_DIR}/ui-work")
    execute_process(COMMAND "${CMAKE_COMMAND}" -E env "PATH=${node_folder}:$ENV{PATH}" npm_config_legacy_peer_deps=true
        "${CMAKE_COMMAND}" "-DUI_SOURCE_DIR=${UI_SOURCE}" "-DUI_BINARY_DIR=${work}" "-DLLAMA_SOURCE_DIR=${LLAMA_DIR}"
        -DLLAMA_BUILD_NUMBER=${LLAMA_BUILD_NUMBER} -DHF_VERSION=b${LLAMA_BUILD_NUMBER} -DHF_ENABLED=OFF -DBUILD_UI=ON
        -P "${LLAMA_DIR}/scripts/ui-assets.cmake" RESULT_VARIABLE failed)
    if(NOT failed AND EXISTS "${work}/dist/index.html")
        collect_licences("${work}/ui-src/apps/chat/node_modules" "${work}/dist/licenses.txt")
        file(COPY "${work}/dist/" DESTINATION "${destination}.part")
        file(RENAME "${destination}.part" "${destination}")
    endif()
    file(REMOVE_RECURSE "${work}")
endfunction()

function(provide_ui)
    digest_of_ui(digest)
    set(built "${PROJECT_SOURCE_DIR}/build/ui/${digest}")
    if(NOT EXISTS "${built}")
        find_node_folder(node_folder)
        if(NOT node_folder)
            leave_out("the web UI" "Install Node 22.17 or later with npm, or micromamba, and ${REINSTALL}.")
            return()
        endif()
        build_ui("${node_folder}" "${built}")
    endif()
    if(EXISTS "${built}")
        file(COPY "${built}/" DESTINATION "${UI_SOURCE}/dist")
    else()
        leave_out("the web UI" "npm failed, as it does offline. To see why, add -v and ${REINSTALL}.")
    endif()
endfunction()

if(LLAMA_USE_PREBUILT_UI)
    message(STATUS "llama.cpp will download its web UI, as LLAMA_USE_PREBUILT_UI asks")
elseif(DEFINED LLAMA_BUILD_UI AND NOT LLAMA_BUILD_UI)
    file(REMOVE_RECURSE "${UI_SOURCE}/dist")
    leave_out("the web UI" "Drop -DLLAMA_BUILD_UI=OFF, and ${REINSTALL}.")
elseif(NOT EXISTS "${UI_SOURCE}/dist/index.html")
    provide_ui()
endif()

set(LLAMA_BUILD_UI OFF) # hides the option from llama.cpp
set(LLAMA_USE_PREBUILT_UI OFF CACHE BOOL "") # that download is not pinned
