# Stand-ins for the CUDA driver and NCCL, described in stand_in.h. NVIDIA_ROOT is the "nvidia"
# folder that NVIDIA's wheels install.
cmake_minimum_required(VERSION 3.18)
project(perseus_stand_in CXX)

if(NOT EXISTS ${NVIDIA_ROOT}/cu13/include/cuda.h OR NOT EXISTS ${NVIDIA_ROOT}/nccl/include/nccl.h)
  message(FATAL_ERROR "NVIDIA_ROOT='${NVIDIA_ROOT}' must hold cu13/include and nccl/include")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
find_package(Threads REQUIRED)
get_filename_component(root ../.. ABSOLUTE)

function(add_stand_in target folder name version)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(${target} SHARED ${sources})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${version}
                        UNITY_BUILD ON UNITY_BUILD_MODE BATCH UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${target} PUBLIC ${root})
  target_include_directories(${target} SYSTEM PUBLIC ${NVIDIA_ROOT}/cu13/include
                             ${NVIDIA_ROOT}/nccl/include)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Werror -ffp-contract=off
                         -fno-semantic-interposition)
  # The streams' threads outlive a dlclose.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete)
  target_link_libraries(${target} PRIVATE Threads::Threads rt)
endfunction()

add_stand_in(stand_in_cuda driver cuda 1)
add_stand_in(stand_in_nccl nccl nccl 2)
target_link_libraries(stand_in_nccl PUBLIC stand_in_cuda)

# The loops over elements are the only code worth optimising in every build.
set_source_files_properties(driver/kernels.cpp nccl/arithmetic.cpp PROPERTIES
                            SKIP_UNITY_BUILD_INCLUSION ON
                            COMPILE_OPTIONS "-O2;-fvisibility=hidden;-Wno-unknown-pragmas")
