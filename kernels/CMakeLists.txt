set(supported 80 89 90 100 120)
set(XPD_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}"
    CACHE STRING "GPUs to build for; the first also gives PTX. Default: ${supported}")
if(XPD_CUDA)
  find_program(XPD_NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
endif()

set(major 0)
if(XPD_CUDA AND XPD_NVCC)
  execute_process(COMMAND ${XPD_NVCC} --version OUTPUT_VARIABLE about)
  string(REGEX REPLACE ".*release ([0-9]+).*" "\\1" major "${about}")
  execute_process(COMMAND ${XPD_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
else()
  message(STATUS "Building for the CPU only")
endif()

add_subdirectory(cpu)
add_library(xpd_kernels STATIC cuda/runner.c)
target_compile_definitions(xpd_kernels PRIVATE XPD_NVCC_MAJOR=${major})
target_link_libraries(xpd_kernels PUBLIC xpd_cpu_kernels xpd_proto)

function(xpd_fatbin image architectures masks steps)
  if(NOT architectures)
    set(architectures ${supported})
  endif()
  list(GET architectures 0 oldest)
  set(targets -gencode=arch=compute_${oldest},code=compute_${oldest})
  foreach(arch ${architectures})
    if(known MATCHES "sm_${arch}\n")
      list(APPEND targets -gencode=arch=compute_${arch},code=sm_${arch})
    else()
      message(STATUS "This nvcc lacks sm_${arch}; such GPUs will compile the PTX")
    endif()
  endforeach()
  add_custom_command(
    OUTPUT ${image}
    COMMAND ${XPD_NVCC} -std=c++17 -O3 -fmad=false -fatbin -Xfatbin=-compress-all ${targets}
            -DXPD_WITH_MASKS=${masks} -DXPD_WITH_STEPS=${steps} ${ARGN} -I${PROJECT_SOURCE_DIR}
            -I${PROJECT_SOURCE_DIR}/include -MD -MF ${image}.d
            ${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels.cu -o ${image}
    DEPENDS cuda/kernels.cu
    DEPFILE ${image}.d
    VERBATIM)
endfunction()

# Further arguments go to nvcc. Without XPD_SPANS_NODES, an image serves any number of nodes.
function(xpd_cuda_image name masks steps)
  if(XPD_CUDA AND XPD_NVCC)
    set(image ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
    xpd_fatbin(${image} "${XPD_CUDA_ARCHITECTURES}" ${masks} ${steps} ${ARGN})
  else()
    set(image ${CMAKE_CURRENT_BINARY_DIR}/empty)
    file(CONFIGURE OUTPUT ${image} CONTENT "")
  endif()
  xpd_embed(${name} ${image})
  target_sources(xpd_kernels PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.c)
endfunction()

# For a build that leaves GPUs out: one image for all of those, and the largest for the oldest.
set(samples)
set(others ${supported})
list(REMOVE_ITEM others "" ${XPD_CUDA_ARCHITECTURES})
if(XPD_CUDA AND XPD_NVCC AND XPD_CUDA_ARCHITECTURES AND others)
  set(samples ${CMAKE_CURRENT_BINARY_DIR}/steps.fatbin ${CMAKE_CURRENT_BINARY_DIR}/simple.fatbin)
  list(GET others 0 oldest)
  xpd_fatbin(${CMAKE_CURRENT_BINARY_DIR}/steps.fatbin ${oldest} true true)
  xpd_fatbin(${CMAKE_CURRENT_BINARY_DIR}/simple.fatbin "${others}" false false -DXPD_SPANS_NODES=false)
endif()
add_custom_target(every_gpu DEPENDS ${samples})

xpd_cuda_image(xpd_any_steps true true)
xpd_cuda_image(xpd_one_node_steps false true -DXPD_SPANS_NODES=false)
xpd_cuda_image(xpd_one_node_waves false false -DXPD_SPANS_NODES=false -DXPD_WITH_WAVES=true)
xpd_cuda_image(xpd_one_node_masks true false -DXPD_SPANS_NODES=false)
xpd_cuda_image(xpd_spanning_masks true false -DXPD_SPANS_NODES=true)
xpd_cuda_image(xpd_one_node false false -DXPD_SPANS_NODES=false)
xpd_cuda_image(xpd_without_lines false false -DXPD_SPANS_NODES=false -DXPD_WITH_LINES=false)
xpd_cuda_image(xpd_spanning false false -DXPD_SPANS_NODES=true)
