# The fuzzers link the daemon's own sources. Without XPD_FUZZ nothing here is built, but it has
# compile commands for the linter.
get_target_property(daemon_sources xpd_server SOURCES)
list(FILTER daemon_sources EXCLUDE REGEX "/server/(main\\.c|transports/ucx/|rpc/|metrics/|dumps/)")
add_library(xpd_fuzzed_daemon STATIC EXCLUDE_FROM_ALL ${daemon_sources}
            ${PROJECT_SOURCE_DIR}/server/rpc/status_groups.c)
target_link_libraries(xpd_fuzzed_daemon PUBLIC xpd_kernels xpd_rpc ${XPD_VERBS_LDFLAGS}
                                               PkgConfig::XPD_CRYPTO)
target_include_directories(xpd_fuzzed_daemon SYSTEM PRIVATE ${XPD_VERBS_INCLUDE_DIRS})
# Or the linter would check each of them twice.
set_target_properties(xpd_fuzzed_daemon PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_library(xpd_fuzz_base OBJECT EXCLUDE_FROM_ALL fuzz.c mock_worker.c)
target_link_libraries(xpd_fuzz_base PUBLIC xpd_fuzzed_daemon)

# A daemon without threads. Its objects come first, and so take the place of base/region.c.
add_library(xpd_fuzz_stage OBJECT EXCLUDE_FROM_ALL calls.c mock_regions.c stage.c turns.c)
target_link_libraries(xpd_fuzz_stage PUBLIC xpd_fuzzed_daemon)
foreach(function xpd_now_ns xpd_random_id xpd_core_count xpd_sleep_while xpd_spin_while xpd_wake
                 pthread_create pthread_setname_np pthread_timedjoin_np)
  target_link_options(xpd_fuzz_stage INTERFACE LINKER:--wrap=${function})
endforeach()

add_custom_target(fuzzers)
function(xpd_fuzzer name library)
  add_executable(${name}_fuzzer EXCLUDE_FROM_ALL ${name}_fuzzer.c)
  target_link_libraries(${name}_fuzzer PRIVATE xpd_fuzz_base ${library})
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer ${ARGN})
  add_dependencies(fuzzers ${name}_fuzzer)
endfunction()

xpd_fuzzer(flags xpd_fuzzed_daemon LINKER:--wrap=getaddrinfo)
xpd_fuzzer(frames xpd_fuzzed_daemon)
xpd_fuzzer(socket xpd_fuzzed_daemon LINKER:--wrap=sendmsg)
foreach(name jobs collect wire manifest membership records resume pools)
  xpd_fuzzer(${name} xpd_fuzz_stage)
endforeach()
