pkg_check_modules(CMOCKA IMPORTED_TARGET cmocka)
if(NOT CMOCKA_FOUND)
  message(STATUS "Leaving out the C tests: cmocka is missing")
  return()
endif()

add_custom_target(c_tests)

# xpd_c_test(name SOURCES ... LIBRARIES ...) builds bin/name_test. Status 77 means skipped.
function(xpd_c_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  add_executable(${name}_test ${test_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${test_LIBRARIES} PkgConfig::CMOCKA m)
  add_dependencies(c_tests ${name}_test)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()

add_library(xpd_reference STATIC reference.c)

foreach(level portable avx2 avx512)
  xpd_c_test(rows_${level} SOURCES rows_test.c LIBRARIES xpd_cpu_kernels xpd_reference)
  target_compile_definitions(rows_${level}_test PRIVATE LEVEL="${level}")
endforeach()
