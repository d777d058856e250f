include(${PROJECT_SOURCE_DIR}/proto/rpc.cmake)

pkg_check_modules(XPD_VERBS REQUIRED IMPORTED_TARGET libibverbs)
pkg_check_modules(XPD_UCX REQUIRED IMPORTED_TARGET ucx>=1.13)
pkg_check_modules(XPD_HTTP REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.71)
pkg_check_modules(XPD_CRYPTO REQUIRED IMPORTED_TARGET GLOBAL libcrypto)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(expertd ${sources})
target_link_libraries(expertd PRIVATE xpd_kernels xpd_rpc PkgConfig::XPD_VERBS PkgConfig::XPD_UCX
                                      PkgConfig::XPD_HTTP PkgConfig::XPD_CRYPTO)
install(TARGETS expertd DESTINATION ${CMAKE_INSTALL_BINDIR})
