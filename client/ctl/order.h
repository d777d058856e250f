/* Comparisons for qsort(). */
#ifndef XPD_CLIENT_CTL_ORDER_H
#define XPD_CLIENT_CTL_ORDER_H

static inline int xpd_doubles_ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

#endif
