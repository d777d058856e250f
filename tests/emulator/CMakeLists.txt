find_library(XPD_FIBERS boost_context)
if(NOT XPD_CUDA_INCLUDE OR NOT XPD_FIBERS OR XPD_SANITIZE OR XPD_SANITIZE_THREADS)
  message(STATUS "Leaving out the GPU emulator: it needs CUDA's headers and Boost.Context")
  return()
endif()
enable_language(CXX)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "-O1;-g1;-ffp-contract=off;-fno-strict-aliasing")
add_library(emulated_cuda MODULE driver.cc blocks.cc kernels.cc ../c/mock_cuda.c ../c/mock_cuda_rest.c)
target_include_directories(emulated_cuda SYSTEM PRIVATE ${XPD_CUDA_INCLUDE})
target_link_libraries(emulated_cuda PRIVATE ${XPD_FIBERS} Threads::Threads ${CMAKE_DL_LIBS})
# In a folder of its own, which tests put on the path of libraries.
set_target_properties(emulated_cuda PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 CXX_STANDARD 17
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/emulator EXPORT_COMPILE_COMMANDS OFF)
