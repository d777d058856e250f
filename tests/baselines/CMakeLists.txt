add_executable(ship_rate ship_rate.c)
target_link_libraries(ship_rate PRIVATE xpd_library_static xpd_base)

find_package(MPI QUIET COMPONENTS C)
if(NOT MPI_C_FOUND)
  message(STATUS "No MPI, so no mpi_pair baseline")
  return()
endif()

# The data, the checks and the method are those of expertctl bench.
set(workload cell.c check.c pool.c routing.c workload.c)
list(TRANSFORM workload PREPEND ${PROJECT_SOURCE_DIR}/client/ctl/bench/)
add_executable(mpi_pair mpi_pair.c alltoall.c ${workload})
target_link_libraries(mpi_pair PRIVATE xpd_cpu_kernels xpd_proto xpd_base MPI::MPI_C m)
