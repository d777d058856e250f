# What lets other builds find libexpertd. Paths are relative, so an installation can be moved.
include(CMakePackageConfigHelpers)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/expertd)
install(EXPORT expertd NAMESPACE expertd:: FILE expertdConfig.cmake DESTINATION ${package})
# The C API only ever grows.
write_basic_package_version_file(expertdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/expertdConfigVersion.cmake DESTINATION ${package})

file(RELATIVE_PATH headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(expertd.pc.in expertd.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/expertd.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(SKBUILD)
  # From the build folder, where the programs still know the paths of their libraries.
  install(CODE "execute_process(
    COMMAND bash \"${PROJECT_SOURCE_DIR}/scripts/fill-wheel\" \"\${CMAKE_INSTALL_PREFIX}\"
            \"$<TARGET_FILE:expertd>\" \"$<TARGET_FILE:expertctl>\"
    COMMAND_ERROR_IS_FATAL ANY)")
endif()
