include(${PROJECT_SOURCE_DIR}/proto/rpc.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(expertd ${sources})
target_link_libraries(expertd PRIVATE xpd_kernels xpd_rpc)
install(TARGETS expertd DESTINATION ${CMAKE_INSTALL_BINDIR})
