#include "client/ctl/top/top.h"

#include "base/wait.h"

#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>
#include <wchar.h>

/* The other screen, with no cursor and no wrapping; and back. */
#define ENTER "\033[?1049h\033[?25l\033[?7l"
#define LEAVE "\033[m\033[?7h\033[?25h\033[?1049l"

static struct termios before;
static bool has_keys;
static int notes[2]; /* A pipe of signals' numbers, and of 0 for a wake. */

static void put(const char *text)
{
    (void)!write(STDOUT_FILENO, text, strlen(text));
}

static void enter(void)
{
    struct termios keys = before;
    keys.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    keys.c_cc[VMIN] = 1;
    if (has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    put(ENTER);
}

/* Safe in a signal handler. */
void xpd_terminal_close(void)
{
    put(LEAVE);
    if (has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &before);
}

static void note(int number)
{
    int saved = errno;
    (void)!write(notes[1], &(char){(char)number}, 1);
    errno = saved;
}

static void die(int number)
{
    xpd_terminal_close();
    signal(number, SIG_DFL);
    raise(number);
}

static void handle(int number, void (*handler)(int))
{
    sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
}

xpd_status_t xpd_terminal_open(void)
{
    static const int noted[] = {SIGINT, SIGWINCH, SIGTSTP, SIGCONT};
    static const int fatal[] = {SIGTERM, SIGHUP,  SIGQUIT, SIGPIPE, SIGALRM, SIGUSR1,
                                SIGUSR2, SIGABRT, SIGSEGV, SIGBUS,  SIGFPE,  SIGILL};
    if (pipe2(notes, O_CLOEXEC | O_NONBLOCK) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot make a pipe: %m");
    setlocale(LC_CTYPE, "C.UTF-8");
    has_keys = tcgetattr(STDIN_FILENO, &before) == 0;
    for (size_t i = 0; i < sizeof noted / sizeof *noted; i++)
        handle(noted[i], note);
    for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++)
        handle(fatal[i], die);
    enter();
    return XPD_OK;
}

void xpd_terminal_size(int *width, int *height)
{
    struct winsize size = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    *width = size.ws_col ? size.ws_col : 80;
    *height = size.ws_row ? size.ws_row : 24;
}

static void show_line(const char *at, const char *end, int room)
{
    for (size_t length; at < end; at += length) {
        wchar_t wide;
        bool escape = *at == '\033';
        length = escape ? strcspn(at, "m") + 1 : mbrtowc(&wide, at, end - at, &(mbstate_t){0});
        if (length > (size_t)(end - at)) { /* This machine has no UTF-8 locale. */
            length = 1;
            room--;
        } else if (!escape) {
            room -= wcwidth(wide) < 0 ? 1 : wcwidth(wide);
        }
        if (escape || room >= 0)
            fwrite(at, 1, length, stdout);
    }
    /* On a full line this would erase the last column. */
    if (room > 0)
        fputs("\033[K", stdout);
}

void xpd_terminal_show(const char *lines)
{
    int width, height;
    xpd_terminal_size(&width, &height);
    for (int row = 1; row <= height; row++) {
        const char *end = strchrnul(lines, '\n');
        printf("\033[%dH", row);
        show_line(lines, end, width);
        lines = *end ? end + 1 : end;
    }
    fflush(stdout);
}

static void suspend(void)
{
    xpd_terminal_close();
    handle(SIGTSTP, SIG_DFL);
    raise(SIGTSTP);
    handle(SIGTSTP, note);
}

xpd_terminal_event_t xpd_terminal_await(int64_t ns)
{
    struct pollfd sources[] = {{notes[0], POLLIN, 0}, {has_keys ? STDIN_FILENO : -1, POLLIN, 0}};
    char got;
    poll(sources, 2, ns < 0 ? -1 : (int)((ns + XPD_MS - 1) / XPD_MS));
    if (read(notes[0], &got, 1) == 1) {
        if (got == SIGTSTP)
            suspend();
        if (got == SIGTSTP || got == SIGCONT)
            enter();
        return got == SIGINT ? XPD_TERMINAL_QUIT : XPD_TERMINAL_WOKEN;
    }
    if (!sources[1].revents)
        return XPD_TERMINAL_WOKEN;
    if (read(STDIN_FILENO, &got, 1) != 1 || got == 'q' || got == 'Q')
        return XPD_TERMINAL_QUIT;
    return got == '\t' ? XPD_TERMINAL_NEXT : XPD_TERMINAL_WOKEN;
}

void xpd_terminal_wake(void)
{
    note(0);
}
