#include "server/nics/nics.h"

#include "base/wait.h"
#include "server/process.h"

/* A rate covers between one and two of these. */
#define PERIOD_NS (3 * XPD_SECOND)

static const xpd_nics_t *devices;
static xpd_ticker_t ticker;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static xpd_reading_t older[XPD_MAX_NICS + 1], newer[XPD_MAX_NICS + 1];

static xpd_reading_t read_device(uint32_t index)
{
    return index < devices->count ? xpd_port_read(&devices->ports[index])
                                  : xpd_interface_read(devices->tcp_device);
}

static void read_all(void)
{
    for (uint32_t i = 0; i < devices->count + (devices->tcp_device[0] != '\0'); i++) {
        xpd_reading_t reading = read_device(i);
        XPD_HOLD(&lock);
        older[i] = newer[i].at ? newer[i] : reading;
        newer[i] = reading;
    }
}

xpd_status_t xpd_rates_start(const xpd_nics_t *nics)
{
    devices = nics;
    read_all();
    return xpd_ticker_start(&ticker, "xpd-counters", PERIOD_NS, read_all);
}

void xpd_rates_stop(void)
{
    xpd_ticker_stop(&ticker);
}

xpd_reading_t xpd_rates_read(uint32_t index, double per_second[XPD_PORT_COUNTERS])
{
    pthread_mutex_lock(&lock);
    xpd_reading_t then = older[index];
    pthread_mutex_unlock(&lock);
    xpd_reading_t now = read_device(index);
    for (int i = 0; i < XPD_PORT_COUNTERS; i++) {
        /* One that has fallen was cleared, and has counted from 0 since. */
        uint64_t rise = now.totals[i] - (now.totals[i] < then.totals[i] ? 0 : then.totals[i]);
        bool known = then.present[i] && now.at > then.at;
        per_second[i] = known ? (double)rise * XPD_SECOND / (double)(now.at - then.at) : 0;
    }
    return now;
}
