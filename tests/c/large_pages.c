/* Preloaded, it makes the daemon size its regions as on a host with pages of 64 KiB. */
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

long sysconf(int name)
{
    long (*real)(int) = (long (*)(int))dlsym(RTLD_NEXT, "sysconf");
    Dl_info caller;
    /* Libraries need the true size. */
    if (name == _SC_PAGESIZE && dladdr(__builtin_return_address(0), &caller) &&
        strcmp(basename(caller.dli_fname), "expertd") == 0)
        return 64 << 10;
    return real(name);
}
