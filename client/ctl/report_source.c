#include "client/ctl/report_source.h"

#include "base/text.h"
#include "base/wait.h"
#include "client/ctl/commands.h"
#include "client/ctl/rpc.h"
#include "client/ctl/table.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_FLAGS 32

int xpd_report_flags_read(xpd_report_flags_t *flags, const xpd_option_t *own, const char *about,
                          int argc, char **argv)
{
    *flags = (xpd_report_flags_t){XPD_DEFAULT_ADDRESS, "", .timeout_ns = 5 * XPD_SECOND};
    xpd_option_t options[MOST_FLAGS + 1] = {
        XPD_TARGET_OPTIONS(&flags->addr),
        {"timeout", XPD_OPTION_TIME, &flags->timeout_ns, "SECONDS",
         .help = "How long to wait for the reply; other nodes get half of it. Default: 5", .low = 1,
         .high = 3600000},
        {"group", XPD_OPTION_TEXT, &flags->group, "NAME", .help = "Only this group or pool"},
        {"job", XPD_OPTION_TEXT, &flags->job, "TEXT", .help = "Only this job's groups"},
        {"file", XPD_OPTION_TEXT, &flags->file, "PATH",
         .help = "Read the records that a daemon wrote out, and ask none"},
        {"json", XPD_OPTION_SWITCH, &flags->json, .help = "Print JSON"},
        {"help", XPD_OPTION_SWITCH, &flags->help, .help = "Print this and exit"}};
    xpd_option_t *next = options;
    while (next->name)
        next++;
    while (own && own->name && next < options + MOST_FLAGS)
        *next++ = *own++;

    xpd_address_t address;
    xpd_status_t status = xpd_options_parse(options, argc, argv);
    if (flags->help)
        return xpd_ctl_help(argv[0], about, options);
    if (status == XPD_OK)
        status = xpd_ctl_check_target(flags->addr, &address);
    return status == XPD_OK ? -1 : xpd_ctl_complain(XPD_EXIT_USAGE);
}

static xpd_status_t read_file(const char *path, Expertd__V1__Report **report)
{
    size_t header = strlen(XPD_DUMP_HEADER);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* A FIFO must not hang it. */
    if (fd < 0)
        return xpd_fail(XPD_ERR_INVALID, "cannot read %s: %m", path);
    struct stat about;
    size_t size = fstat(fd, &about) == 0 && S_ISREG(about.st_mode) ? (size_t)about.st_size : 0;
    uint8_t *bytes = size > header ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0) : MAP_FAILED;
    close(fd);
    *report = NULL;
    if (bytes != MAP_FAILED && memcmp(bytes, XPD_DUMP_HEADER, header) == 0)
        *report = expertd__v1__report__unpack(NULL, size - header, bytes + header);
    if (bytes != MAP_FAILED)
        munmap(bytes, size);
    return *report ? XPD_OK : xpd_fail(XPD_ERR_INVALID, "%s is not a whole file of records", path);
}

static void keep_wanted(Expertd__V1__NodeReport *node, const xpd_report_flags_t *flags)
{
    size_t kept = 0;
    for (size_t g = 0; g < node->n_groups; g++) {
        if ((!*flags->group || strcmp(node->groups[g]->name, flags->group) == 0) &&
            (!flags->job || strcmp(node->groups[g]->job, flags->job) == 0))
            node->groups[kept++] = node->groups[g];
        else
            expertd__v1__group_report__free_unpacked(node->groups[g], NULL);
    }
    node->n_groups = kept;
}

static void make_printable(ProtobufCMessage *message)
{
    for (unsigned f = 0; message && f < message->descriptor->n_fields; f++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[f];
        bool text = field->type == PROTOBUF_C_TYPE_STRING;
        if (!text && field->type != PROTOBUF_C_TYPE_MESSAGE)
            continue;
        void **values = (void **)((char *)message + field->offset);
        size_t count = 1;
        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            count = *(size_t *)((char *)message + field->quantifier_offset);
            values = *values;
        }
        for (size_t i = 0; i < count; i++) {
            if (text)
                xpd_make_printable(values[i]);
            else
                make_printable(values[i]);
        }
    }
}

static xpd_status_t ask(const xpd_report_flags_t *flags, uint32_t records,
                        Expertd__V1__Report **report)
{
    xpd_address_t address;
    XPD_TRY(xpd_address_parse("--addr", flags->addr, &address));
    Expertd__V1__ReportRequest request = EXPERTD__V1__REPORT_REQUEST__INIT;
    request.group = (char *)flags->group;
    request.records = records;
    request.timeout_ms = (uint32_t)(flags->timeout_ns / XPD_MS + 1) / 2;
    const xpd_rpc_t rpc = {records ? XPD_RECORDS_PATH : XPD_STATS_PATH, &request.base,
                           &expertd__v1__report__descriptor};
    return xpd_ctl_call(&address, (double)flags->timeout_ns / XPD_SECOND, &rpc,
                        (ProtobufCMessage **)report);
}

xpd_status_t xpd_report_get(const xpd_report_flags_t *flags, uint32_t records,
                            Expertd__V1__Report **report)
{
    XPD_TRY(flags->file ? read_file(flags->file, report) : ask(flags, records, report));
    for (size_t n = 0; n < (*report)->n_nodes; n++)
        keep_wanted((*report)->nodes[n], flags);
    make_printable(&(*report)->base);
    return XPD_OK;
}

int xpd_report_complain(void)
{
    xpd_write_line(stderr, "expertctl: %s", xpd_last_error());
    return XPD_EXIT_FAILURE;
}

static void add_part(xpd_whole_group_t *whole, const Expertd__V1__NodeReport *node,
                     const Expertd__V1__GroupReport *part)
{
    if (strcmp(whole->ending->status, "left") == 0 && part->status[0])
        whole->ending = part;
    for (size_t i = 0; i < part->n_members; i++) {
        uint32_t rank = part->members[i]->rank;
        if (rank >= whole->first->ranks || whole->masked[rank])
            continue;
        whole->members[rank] = part->members[i];
        whole->nodes[rank] = node;
        whole->node_names[rank] = node->node;
    }
}

static void put_together(const Expertd__V1__Report *report, xpd_whole_group_t *whole)
{
    const Expertd__V1__GroupReport *first = whole->ending = whole->first;
    for (uint32_t rank = 0; rank < first->ranks; rank++)
        whole->node_names[rank] = "";
    for (size_t i = 0; i < first->n_masked; i++)
        whole->masked[first->masked[i] % XPD_MAX_RANKS] = true;
    for (size_t n = 0; n < first->n_traffic; n++)
        for (size_t i = 0; i < first->traffic[n]->n_ranks; i++)
            if (first->traffic[n]->ranks[i] < first->ranks)
                whole->node_names[first->traffic[n]->ranks[i]] = first->traffic[n]->node;
    for (size_t n = 0; n < report->n_nodes; n++)
        for (size_t g = 0; g < report->nodes[n]->n_groups; g++)
            if (strcmp(report->nodes[n]->groups[g]->id, first->id) == 0)
                add_part(whole, report->nodes[n], report->nodes[n]->groups[g]);
}

void xpd_report_visit(const Expertd__V1__Report *report,
                      void (*visit)(const xpd_whole_group_t *, void *), void *context)
{
    for (size_t g = 0; report->n_nodes && g < report->nodes[0]->n_groups; g++) {
        xpd_whole_group_t whole = {.first = report->nodes[0]->groups[g]};
        if (whole.first->ranks > XPD_MAX_RANKS)
            continue;
        put_together(report, &whole);
        visit(&whole, context);
    }
}
