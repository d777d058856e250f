# Libraries that tests preload into the daemon.
add_library(preload_early_thread MODULE early_thread.c)
add_library(preload_verbs MODULE mock_verbs.c)
target_include_directories(preload_verbs SYSTEM PRIVATE ${XPD_VERBS_INCLUDE_DIRS})
target_link_libraries(preload_verbs PRIVATE ${CMAKE_DL_LIBS})
foreach(name fail_registration late_puts pretend_direct pretend_rdma)
  add_library(preload_${name} MODULE ${name}.c)
  target_include_directories(preload_${name} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(preload_${name} SYSTEM PRIVATE ${XPD_UCX_INCLUDE_DIRS})
  set_target_properties(preload_${name} PROPERTIES C_EXTENSIONS ON)
  target_link_libraries(preload_${name} PRIVATE ${CMAKE_DL_LIBS})
endforeach()

add_library(preload_large_pages MODULE large_pages.c)
target_link_libraries(preload_large_pages PRIVATE ${CMAKE_DL_LIBS})
add_library(preload_stale_rows MODULE stale_rows.c)
# A preloaded library with the driver's name is what dlopen() then gives.
add_library(preload_cuda MODULE mock_cuda.c mock_cuda_rest.c)
target_link_options(preload_cuda PRIVATE LINKER:-soname,libcuda.so.1)
add_library(preload_nvml MODULE mock_nvml.c)
target_link_options(preload_nvml PRIVATE LINKER:-soname,libnvidia-ml.so.1)
add_library(preload_split_gpu MODULE split_gpu.c)

add_executable(expertd_damaged damage_messages.c)
target_link_libraries(expertd_damaged PRIVATE xpd_server)
target_link_options(expertd_damaged PRIVATE LINKER:--wrap=xpd_endpoint_send)

pkg_check_modules(CMOCKA IMPORTED_TARGET cmocka)
if(NOT CMOCKA_FOUND)
  message(STATUS "Leaving out the C tests: cmocka is missing")
  return()
endif()

add_custom_target(c_tests)

# xpd_c_test(name SOURCES ... BORROWED ... LIBRARIES ...) builds bin/name_test. Status 77 means
# skipped. Borrowed sources belong to another target, and the linter checks them only there.
function(xpd_c_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;BORROWED;LIBRARIES")
  add_executable(${name}_test ${test_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${test_LIBRARIES} PkgConfig::CMOCKA m)
  if(test_BORROWED)
    add_library(${name}_borrowed OBJECT ${test_BORROWED})
    set_target_properties(${name}_borrowed PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    target_link_libraries(${name}_borrowed PRIVATE ${test_LIBRARIES})
    target_link_libraries(${name}_test PRIVATE ${name}_borrowed)
  endif()
  add_dependencies(c_tests ${name}_test)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()

add_library(xpd_reference STATIC reference.c)

foreach(level portable avx2 avx512)
  xpd_c_test(rows_${level} SOURCES rows_test.c LIBRARIES xpd_cpu_kernels xpd_reference)
  target_compile_definitions(rows_${level}_test PRIVATE LEVEL="${level}")
endforeach()
set_target_properties(rows_avx2_test rows_avx512_test PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

foreach(name options text job layout message)
  xpd_c_test(${name} SOURCES ${name}_test.c LIBRARIES xpd_proto)
endforeach()

xpd_c_test(columns SOURCES columns_test.c LIBRARIES xpd_cpu_kernels)
xpd_c_test(streaming SOURCES streaming_test.c LIBRARIES xpd_cpu_kernels)
xpd_c_test(pause SOURCES pause_test.c BORROWED ${PROJECT_SOURCE_DIR}/server/nics/pause.c
           LIBRARIES xpd_base)
xpd_c_test(flight SOURCES flight_test.c BORROWED ${PROJECT_SOURCE_DIR}/server/shippers/pacing.c
           LIBRARIES xpd_base)

xpd_c_test(priority SOURCES priority_test.c BORROWED ${PROJECT_SOURCE_DIR}/server/shippers/pacing.c
           LIBRARIES xpd_cpu_kernels)

file(GLOB nics_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/server/nics/*.c)
list(FILTER nics_sources EXCLUDE REGEX "/rates.c$")
xpd_c_test(nics SOURCES nics_test.c
           BORROWED mock_verbs.c ${nics_sources} ${PROJECT_SOURCE_DIR}/server/log.c LIBRARIES xpd_base)
target_include_directories(nics_borrowed SYSTEM PUBLIC ${XPD_VERBS_INCLUDE_DIRS})

if(XPD_CUDA AND XPD_NVCC)
  file(REAL_PATH ${XPD_NVCC} nvcc)
  get_filename_component(toolkit ${nvcc}/../.. ABSOLUTE)
  find_path(XPD_CUDA_INCLUDE cuda.h HINTS ${toolkit}/include NO_DEFAULT_PATH)
  find_library(XPD_CUDA_STUB cuda HINTS ${toolkit} PATH_SUFFIXES lib64/stubs lib/stubs stubs)
  if(XPD_CUDA_INCLUDE)
    xpd_c_test(cuda_api SOURCES cuda_api_check.c LIBRARIES xpd_base)
    target_include_directories(cuda_api_test SYSTEM PRIVATE ${XPD_CUDA_INCLUDE})
    target_compile_definitions(cuda_api_test PRIVATE DRIVER_STUB="${XPD_CUDA_STUB}")
  endif()
endif()

add_library(xpd_test_daemon STATIC daemon.c)
target_link_libraries(xpd_test_daemon PRIVATE xpd_library PkgConfig::CMOCKA)
foreach(name rounds errors)
  xpd_c_test(${name} SOURCES ${name}_test.c
             LIBRARIES xpd_test_daemon xpd_library xpd_reference Threads::Threads)
  add_dependencies(${name}_test expertd)
endforeach()

# A sanitized library needs the sanitizers' own.
if(NOT XPD_SANITIZE)
  add_test(NAME exports COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/exports.sh $<TARGET_FILE:xpd_library>
                                ${PROJECT_SOURCE_DIR}/include/expertd.h)
endif()
