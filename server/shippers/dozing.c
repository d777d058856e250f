/* Sets the duties of idle groups aside, so that a rail's passes cost nothing for them. */
#include "base/wait.h"
#include "server/settings.h"
#include "server/shippers/span.h"

#define SWEEP_NS (20 * XPD_MS)

void xpd_duty_stir(xpd_duty_t *duty)
{
    /* A stirred duty gets another pass before it can doze, so a stale answer here is safe. */
    if (duty->state != XPD_DUTY_STIRRED &&
        atomic_exchange(&duty->state, XPD_DUTY_STIRRED) == XPD_DUTY_DOZING)
        duty->rail->stirred = true;
}

void xpd_duty_wake(xpd_duty_t *duty)
{
    xpd_duty_stir(duty);
    xpd_rail_wake(duty->rail);
}

void xpd_rail_rouse(xpd_rail_t *rail)
{
    /* Now and then all get a pass, for what wakes nobody, such as a link's silence. */
    bool all = rail->now >= rail->review_at;
    if (!all && !(rail->stirred && atomic_exchange(&rail->stirred, false)))
        return;
    if (all) {
        rail->review_at = rail->now + xpd_heartbeat_ns();
        rail->sweep_at = rail->now;
    }
    for (xpd_duty_t **place = &rail->dozing, *duty; (duty = *place);) {
        if (all)
            atomic_compare_exchange_strong(&duty->state, &(int){XPD_DUTY_DOZING}, XPD_DUTY_QUIET);
        if (duty->state == XPD_DUTY_DOZING) {
            place = &duty->next;
            continue;
        }
        *place = duty->next;
        duty->next = rail->duties;
        rail->duties = duty;
    }
}

static bool may_doze(xpd_duty_t *duty)
{
    /* A GPU cannot wake a thread. */
    return duty->span->group->shape.device == XPD_DEVICE_CPU && xpd_duty_is_idle(duty) &&
           xpd_settings.pollers != XPD_POLLERS_HOT;
}

void xpd_rail_sweep(xpd_rail_t *rail)
{
    if (rail->now < rail->sweep_at)
        return;
    rail->sweep_at = rail->now + SWEEP_NS;
    for (xpd_duty_t **place = &rail->duties, *duty; (duty = *place);) {
        if (atomic_compare_exchange_strong(&duty->state, &(int){XPD_DUTY_STIRRED},
                                           XPD_DUTY_QUIET) ||
            !may_doze(duty) ||
            !atomic_compare_exchange_strong(&duty->state, &(int){XPD_DUTY_QUIET},
                                            XPD_DUTY_DOZING)) {
            place = &duty->next;
            continue;
        }
        *place = duty->next;
        duty->next = rail->dozing;
        rail->dozing = duty;
    }
}
