/*
 * expertctl's commands. argv[0] is the command's name, and flags that came before it follow it.
 * Each returns the exit status.
 */
#ifndef XPD_CLIENT_CTL_COMMANDS_H
#define XPD_CLIENT_CTL_COMMANDS_H

enum { XPD_EXIT_OK = 0, XPD_EXIT_FAILURE = 1, XPD_EXIT_USAGE = 2 };

int xpd_ctl_demo(int argc, char **argv);
int xpd_ctl_bench(int argc, char **argv);
int xpd_ctl_events(int argc, char **argv);
int xpd_ctl_probe(int argc, char **argv);
int xpd_ctl_doctor(int argc, char **argv);
int xpd_ctl_stats(int argc, char **argv);
int xpd_ctl_top(int argc, char **argv);
int xpd_ctl_trace(int argc, char **argv);
int xpd_ctl_health(int argc, char **argv);
int xpd_ctl_status(int argc, char **argv);
int xpd_ctl_diagnose(int argc, char **argv);
int xpd_ctl_size(int argc, char **argv);
int xpd_ctl_drain(int argc, char **argv);
int xpd_ctl_evict(int argc, char **argv);

#endif
