pkg_check_modules(XPD_CJSON REQUIRED IMPORTED_TARGET libcjson)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(expertctl ${sources})
target_link_libraries(expertctl PRIVATE xpd_library_static xpd_proto xpd_base xpd_rpc
                                        PkgConfig::XPD_CJSON m)
install(TARGETS expertctl DESTINATION ${CMAKE_INSTALL_BINDIR})
