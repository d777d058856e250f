pkg_check_modules(XPD_VERBS REQUIRED IMPORTED_TARGET GLOBAL libibverbs)
pkg_check_modules(XPD_UCX REQUIRED IMPORTED_TARGET GLOBAL ucx>=1.13)
pkg_check_modules(XPD_HTTP REQUIRED IMPORTED_TARGET GLOBAL libmicrohttpd>=0.9.71)
pkg_check_modules(XPD_CRYPTO REQUIRED IMPORTED_TARGET GLOBAL libcrypto)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
# Tests link these objects too.
add_library(xpd_server OBJECT ${sources})
target_link_libraries(xpd_server PUBLIC xpd_kernels xpd_rpc PkgConfig::XPD_VERBS PkgConfig::XPD_UCX
                                        PkgConfig::XPD_HTTP PkgConfig::XPD_CRYPTO)
file(GLOB ucx_sources transports/ucx/*.c)
set_source_files_properties(${ucx_sources} PROPERTIES COMPILE_OPTIONS -std=gnu11) # For `asm`.
add_executable(expertd)
target_link_libraries(expertd PRIVATE xpd_server)
install(TARGETS expertd DESTINATION ${CMAKE_INSTALL_BINDIR})
