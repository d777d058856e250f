add_executable(ship_rate ship_rate.c)
target_link_libraries(ship_rate PRIVATE xpd_library_static xpd_base)

set(site bench/child.c bench/daemon.c bench/site.c scenario/throttle.c)
list(TRANSFORM site PREPEND ${PROJECT_SOURCE_DIR}/client/ctl/)
add_library(xpd_site OBJECT ${site})
# The linter checks these as part of expertctl. Likewise below.
set_target_properties(xpd_site PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_executable(compare_priorities compare_priorities.c load.c)
target_link_libraries(compare_priorities PRIVATE xpd_site xpd_library_static xpd_base)
add_dependencies(compare_priorities expertd)

find_package(MPI QUIET COMPONENTS C)
if(NOT MPI_C_FOUND)
  message(STATUS "No MPI, so no mpi_pair baseline")
  return()
endif()

# The data, the checks and the method are those of expertctl bench.
set(workload cell.c check.c pool.c routing.c workload.c)
list(TRANSFORM workload PREPEND ${PROJECT_SOURCE_DIR}/client/ctl/bench/)
add_library(xpd_workload OBJECT ${workload})
set_target_properties(xpd_workload PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_executable(mpi_pair mpi_pair.c alltoall.c)
target_link_libraries(mpi_pair PRIVATE xpd_workload xpd_cpu_kernels xpd_proto xpd_base MPI::MPI_C m)
