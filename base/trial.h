/*
 * A trial of one GPU's access to another's memory. The driver's word is not enough: PCIe's ACS or
 * an IOMMU can spoil the data, and only trying tells whether a process may map a GPU that it does
 * not see. The owner writes a pattern, and the other side reads it and writes its own.
 */
#ifndef XPD_BASE_TRIAL_H
#define XPD_BASE_TRIAL_H

#include "base/region.h"

typedef struct {
    xpd_mapping_t mapping;
    int fd;
    uint32_t seed;
} xpd_trial_t;

/* Makes a region of at least `bytes` on the GPU. Close it even if this fails. */
xpd_status_t xpd_trial_open(xpd_trial_t *trial, const xpd_gpu_t *owner, size_t bytes);
/*
 * The other side, in any process. Fails with XPD_ERR_MISMATCH for wrong data, and with
 * XPD_ERR_UNSUPPORTED if it cannot map the region. `read_rate`, in bytes a second, may be NULL.
 */
xpd_status_t xpd_trial_answer(const xpd_gpu_t *gpu, int fd, size_t bytes, uint32_t seed,
                              double *read_rate);
/* After the answer. Fails likewise. */
xpd_status_t xpd_trial_check(const xpd_trial_t *trial);
void xpd_trial_close(xpd_trial_t *trial);

#endif
