#include "client/ctl/diagnose/inquiry.h"

#include "base/text.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define SENTENCE_BYTES 2048

typedef struct block {
    struct block *next;
    max_align_t memory[];
} block_t;

double xpd_inquiry_floor(const xpd_inquiry_t *inquiry, double cpu_ns, double gpu_ns)
{
    if (inquiry->threshold_ns > 0)
        return inquiry->threshold_ns;
    return inquiry->on_gpu ? gpu_ns : cpu_ns;
}

void *xpd_inquiry_alloc(xpd_inquiry_t *inquiry, size_t count, size_t size)
{
    block_t *block = calloc(1, sizeof *block + count * size);
    if (!block) {
        inquiry->out_of_memory = true;
        return NULL;
    }
    block->next = inquiry->scratch;
    inquiry->scratch = block;
    return block->memory;
}

void xpd_inquiry_release(xpd_inquiry_t *inquiry)
{
    for (block_t *block; (block = inquiry->scratch); free(block))
        inquiry->scratch = block->next;
}

cJSON *xpd_inquiry_add(xpd_inquiry_t *inquiry, cJSON *to, const char *name, cJSON *item)
{
    if (name ? cJSON_AddItemToObject(to, name, item) : cJSON_AddItemToArray(to, item))
        return item;
    cJSON_Delete(item);
    inquiry->out_of_memory = true;
    return NULL;
}

cJSON *xpd_printable_json(const char *text)
{
    cJSON *string = cJSON_CreateString(text);
    if (string)
        xpd_make_printable(string->valuestring);
    return string;
}

__attribute__((format(printf, 4, 0))) static void add_sentence(xpd_inquiry_t *inquiry, cJSON *to,
                                                               const char *name, const char *format,
                                                               va_list values)
{
    char text[SENTENCE_BYTES];
    vsnprintf(text, sizeof text, format, values);
    if (strncmp(text, "rank", 4) == 0)
        text[0] = 'R';
    xpd_inquiry_add(inquiry, to, name, xpd_printable_json(text));
}

void xpd_find(xpd_inquiry_t *inquiry, const char *kind, const char *format, ...)
{
    inquiry->finding = xpd_inquiry_add(inquiry, inquiry->findings, NULL, cJSON_CreateObject());
    xpd_field_text(inquiry, "kind", kind);
    xpd_field_text(inquiry, "group", inquiry->group ? inquiry->group->first->name : "");
    xpd_field_text(inquiry, "job", inquiry->group ? inquiry->group->first->job : "");
    va_list values;
    va_start(values, format);
    add_sentence(inquiry, inquiry->finding, "summary", format, values);
    va_end(values);
    xpd_inquiry_add(inquiry, inquiry->finding, "evidence", cJSON_CreateArray());
    xpd_inquiry_add(inquiry, inquiry->finding, "ended", cJSON_CreateBool(inquiry->ended));
}

void xpd_evidence(xpd_inquiry_t *inquiry, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    add_sentence(inquiry, cJSON_GetObjectItem(inquiry->finding, "evidence"), NULL, format, values);
    va_end(values);
}

void xpd_next_step(xpd_inquiry_t *inquiry, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    add_sentence(inquiry, inquiry->finding, "next_step", format, values);
    va_end(values);
}

void xpd_field_text(xpd_inquiry_t *inquiry, const char *name, const char *text)
{
    xpd_inquiry_add(inquiry, inquiry->finding, name, xpd_printable_json(text));
}

void xpd_field_number(xpd_inquiry_t *inquiry, const char *name, double number)
{
    xpd_inquiry_add(inquiry, inquiry->finding, name, cJSON_CreateNumber(round(number)));
}

void xpd_field_culprit(xpd_inquiry_t *inquiry, uint32_t rank)
{
    const xpd_rank_report_t *member = inquiry->group->members[rank];
    xpd_field_number(inquiry, "rank", rank);
    xpd_field_text(inquiry, "node", inquiry->group->node_names[rank]);
    xpd_field_text(inquiry, "label", member ? member->label : "");
    xpd_field_text(inquiry, "gpu", member ? member->gpu : "");
    xpd_field_text(inquiry, "nic", member ? member->nic : "");
}

void xpd_field_ranks(xpd_inquiry_t *inquiry, const char *name, const bool *chosen)
{
    cJSON *list = xpd_inquiry_add(inquiry, inquiry->finding, name, cJSON_CreateArray());
    for (uint32_t rank = 0; rank < inquiry->ranks; rank++)
        if (chosen[rank])
            xpd_inquiry_add(inquiry, list, NULL, cJSON_CreateNumber(rank));
}
