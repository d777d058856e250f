# xpd_rpc: gRPC, the generated messages, and the helpers that expertd and expertctl share. It is
# apart from xpd_proto because libexpertd must need only libc.
set(schemas ${PROJECT_SOURCE_DIR}/proto)

# Debian's packages break find_package(gRPC), and its pkg-config takes minutes over a new Abseil.
pkg_get_variable(grpc_prefix grpc prefix)
find_path(XPD_GRPC_HEADERS grpc/grpc.h HINTS ${grpc_prefix}/include REQUIRED)
find_library(XPD_GRPC_LIBRARY grpc HINTS ${grpc_prefix} PATH_SUFFIXES lib REQUIRED)
find_library(XPD_GPR_LIBRARY gpr HINTS ${grpc_prefix} PATH_SUFFIXES lib REQUIRED)
pkg_check_modules(XPD_GRPC REQUIRED IMPORTED_TARGET GLOBAL libprotobuf-c openssl>=3.0)
target_include_directories(PkgConfig::XPD_GRPC INTERFACE ${XPD_GRPC_HEADERS})
target_link_libraries(PkgConfig::XPD_GRPC INTERFACE ${XPD_GRPC_LIBRARY} ${XPD_GPR_LIBRARY})
find_program(XPD_PROTOC protoc REQUIRED)
find_program(XPD_PROTOC_GEN_C protoc-gen-c REQUIRED)
find_path(XPD_GRPC_PROTO grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto
          DOC "The folder of gRPC's own .proto files")
if(NOT XPD_GRPC_PROTO)
  message(FATAL_ERROR "gRPC's .proto files are missing: install grpc-proto, or set XPD_GRPC_PROTO")
endif()

set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
set(protoc ${XPD_PROTOC} -I${schemas} -I${XPD_GRPC_PROTO})
set(own expertd.proto network.proto peer.proto pool.proto report.proto)
set(served ${own} grpc/health/v1/health.proto grpc/reflection/v1/reflection.proto)
list(TRANSFORM own PREPEND ${schemas}/)

set(sources ${served} rpc_descriptor.proto)
list(TRANSFORM sources REPLACE "(.*)\\.proto" "${generated}/\\1.pb-c.c")
list(TRANSFORM sources REPLACE "c$" "h" OUTPUT_VARIABLE headers)
add_custom_command(
  OUTPUT ${sources} ${headers} ${generated}/descriptors.pb
  COMMAND ${protoc} --plugin=${XPD_PROTOC_GEN_C} --c_out=${generated} ${served} rpc_descriptor.proto
  # v1alpha has the wire format of v1, so it needs a descriptor but no code.
  COMMAND ${protoc} --include_imports --descriptor_set_out=${generated}/descriptors.pb ${served}
          grpc/reflection/v1alpha/reflection.proto
  DEPENDS ${own} ${schemas}/rpc_descriptor.proto
  VERBATIM)
xpd_embed(xpd_rpc_descriptors ${generated}/descriptors.pb)

add_library(xpd_rpc STATIC wire.c client.c tls.c ${sources}
                           ${CMAKE_CURRENT_BINARY_DIR}/xpd_rpc_descriptors.c)
target_include_directories(xpd_rpc SYSTEM PUBLIC ${generated})
target_link_libraries(xpd_rpc PUBLIC PkgConfig::XPD_GRPC xpd_base)
include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::XPD_GRPC)
check_symbol_exists(gpr_set_log_function grpc/support/log.h XPD_GRPC_TAKES_LOGGER)
unset(CMAKE_REQUIRED_LIBRARIES)
if(XPD_GRPC_TAKES_LOGGER) # Later ones log through Abseil, which C cannot redirect.
  target_compile_definitions(xpd_rpc PUBLIC XPD_GRPC_TAKES_LOGGER)
endif()
