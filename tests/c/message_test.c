/* Messages over a socket pair, from peers of this version, older ones and newer ones. */
#include "proto/message.h"
#include "tests/c/check.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAGIC 0x0a647078

static int sender, receiver;
static xpd_message_t message;

static int open_pair(UNUSED void **state)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair) != 0)
        return -1;
    sender = pair[0];
    receiver = pair[1];
    memset(&message, 0xff, sizeof message);
    return 0;
}

static int close_pair(UNUSED void **state)
{
    return close(sender) | close(receiver);
}

static void send_raw(const void *data, size_t bytes)
{
    assert_int_equal(write(sender, data, bytes), bytes);
}

static void carries_a_body_and_a_descriptor(UNUSED void **state)
{
    const xpd_region_t region = {.role = XPD_ROLE_BUFFER, .index = 3, .bytes = 1ULL << 40};
    int ends[2];
    char byte;
    assert_int_equal(pipe(ends), 0);
    assert_ok(xpd_send(sender, XPD_MESSAGE_READY, NULL, 0, -1));
    assert_ok(xpd_send(sender, XPD_MESSAGE_REGION, &region, sizeof region, ends[1]));
    close(ends[1]);

    assert_ok(xpd_receive(receiver, &message));
    assert_int_equal(message.type, XPD_MESSAGE_READY);
    assert_int_equal(message.fd, -1);
    assert_ok(xpd_receive(receiver, &message));
    assert_int_equal(message.type, XPD_MESSAGE_REGION);
    assert_int_equal(message.version, XPD_PROTOCOL_VERSION);
    assert_memory_equal(&message.region, &region, sizeof region);
    assert_int_equal(fcntl(message.fd, F_GETFD), FD_CLOEXEC);
    assert_int_equal(write(message.fd, "x", 1), 1);
    assert_int_equal(read(ends[0], &byte, 1), 1);
    close(message.fd);
    close(ends[0]);
}

static void zeroes_what_a_short_body_leaves_out(UNUSED void **state)
{
    const xpd_region_t region = {.role = XPD_ROLE_BOARD, .memory = 1, .index = 2, .bytes = 3};
    assert_ok(xpd_send(sender, XPD_MESSAGE_REGION, &region, offsetof(xpd_region_t, index), -1));
    assert_ok(xpd_receive(receiver, &message));
    const xpd_region_t wanted = {.role = XPD_ROLE_BOARD, .memory = 1};
    assert_memory_equal(&message.region, &wanted, sizeof wanted);
}

static void reads_another_version_s_message_to_its_end(UNUSED void **state)
{
    static const char body[sizeof message + 5000];
    const xpd_message_header_t header = {MAGIC, XPD_PROTOCOL_VERSION + 1, XPD_MESSAGE_JOIN,
                                         sizeof body};
    send_raw(&header, sizeof header);
    send_raw(body, sizeof body);
    assert_ok(xpd_send(sender, XPD_MESSAGE_READY, NULL, 0, -1));

    assert_ok(xpd_receive(receiver, &message));
    assert_int_equal(message.version, XPD_PROTOCOL_VERSION + 1);
    assert_ok(xpd_receive(receiver, &message));
    assert_int_equal(message.type, XPD_MESSAGE_READY);
}

static void a_report_s_text_is_ended_and_printable(UNUSED void **state)
{
    xpd_report_t report = {.status = XPD_ERR_BUSY};
    memset(report.text, '\n', sizeof report.text);
    assert_ok(xpd_send(sender, XPD_MESSAGE_ERROR, &report, sizeof report, -1));
    assert_ok(xpd_receive(receiver, &message));
    assert_int_equal(message.report.status, XPD_ERR_BUSY);
    assert_int_equal(strspn(message.report.text, "?"), sizeof report.text - 1);
    assert_int_equal(strlen(message.report.text), sizeof report.text - 1);

    assert_ok(xpd_send_report(sender, XPD_MESSAGE_GOODBYE, XPD_ERR_DEVICE, "a fault"));
    assert_ok(xpd_receive(receiver, &message));
    assert_string_equal(message.report.text, "a fault");
}

static void refuses_other_protocols_and_huge_bodies(UNUSED void **state)
{
    send_raw("GET / HTTP/1", sizeof(xpd_message_header_t));
    assert_fails(xpd_receive(receiver, &message), XPD_ERR_INVALID, "protocol");
    const xpd_message_header_t header = {MAGIC, XPD_PROTOCOL_VERSION, XPD_MESSAGE_JOIN, UINT32_MAX};
    send_raw(&header, sizeof header);
    assert_fails(xpd_receive(receiver, &message), XPD_ERR_INVALID, "protocol");
}

static void reports_a_peer_that_stops_midway(UNUSED void **state)
{
    const xpd_message_header_t header = {MAGIC, XPD_PROTOCOL_VERSION, XPD_MESSAGE_ALLOC, 32};
    send_raw(&header, sizeof header);
    send_raw("half", 4);
    shutdown(sender, SHUT_RDWR);
    assert_fails(xpd_receive(receiver, &message), XPD_ERR_SYSTEM, "closed");
    assert_int_equal(message.fd, -1);
    /* Without MSG_NOSIGNAL, this would end the test with SIGPIPE. */
    assert_fails(xpd_send(receiver, XPD_MESSAGE_READY, NULL, 0, -1), XPD_ERR_SYSTEM, "write");
}

static void limits_a_socket_s_path(UNUSED void **state)
{
    struct sockaddr_un address;
    char path[sizeof address.sun_path + 1] = "";
    assert_fails(xpd_socket_address(path, &address), XPD_ERR_INVALID, "has 0");
    memset(path, 'a', 107);
    assert_ok(xpd_socket_address(path, &address));
    assert_string_equal(address.sun_path, path);
    path[107] = 'a';
    assert_fails(xpd_socket_address(path, &address), XPD_ERR_INVALID, "has 108");
}

#define WITH_PAIR(test) cmocka_unit_test_setup_teardown(test, open_pair, close_pair)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_PAIR(carries_a_body_and_a_descriptor),
        WITH_PAIR(zeroes_what_a_short_body_leaves_out),
        WITH_PAIR(reads_another_version_s_message_to_its_end),
        WITH_PAIR(a_report_s_text_is_ended_and_printable),
        WITH_PAIR(refuses_other_protocols_and_huge_bodies),
        WITH_PAIR(reports_a_peer_that_stops_midway),
        cmocka_unit_test(limits_a_socket_s_path),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
