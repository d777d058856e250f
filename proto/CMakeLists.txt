add_library(xpd_proto STATIC absence.c control.c footprint.c job.c layout.c message.c plan.c
            pool.c shape.c)
target_link_libraries(xpd_proto PUBLIC xpd_base)
