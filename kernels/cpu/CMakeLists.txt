file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(xpd_cpu_kernels STATIC ${sources})
target_link_libraries(xpd_cpu_kernels PUBLIC xpd_proto m)
