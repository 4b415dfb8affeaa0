/* The fused MoE product on packed weights, in float32. Each output is summed by one thread in a fixed order, so the
 * result does not depend on the number of threads. */
#include <math.h>
#include <stdlib.h>

#include "product.h"

#ifdef _OPENMP
#include <omp.h>
#else
static int omp_get_thread_num(void) { return 0; }
#endif

/* A slot is one choice of one token. A group is a run of sorted slots that chose the same expert. */
typedef struct {
    int64_t expert, first, count;
} Group;

typedef struct {
    Matrix gate_up, down;
    const float *topk_weights;
    int64_t top_k, group_count;
    int64_t *slots; /* Sorted by expert. */
    Group *groups;
    float *inputs;      /* A padded row for each token. */
    float *activations; /* A padded row for each sorted slot. */
    float *output;
} Layer;

/* A counting sort. `next` has one zero for each expert. */
static void group_slots(Layer *layer, const int64_t *ids, int64_t slots, int64_t experts, int64_t *next) {
    for (int64_t slot = 0; slot < slots; slot++)
        if (ids[slot] >= 0 && ids[slot] < experts) next[ids[slot]]++;
    for (int64_t expert = 0, first = 0; expert < experts; expert++) {
        int64_t count = next[expert];
        for (int64_t done = 0; done < count; done += MAX_INPUTS)
            layer->groups[layer->group_count++] = (Group){expert, first + done, smaller(MAX_INPUTS, count - done)};
        next[expert] = first;
        first += count;
    }
    for (int64_t slot = 0; slot < slots; slot++)
        if (ids[slot] >= 0 && ids[slot] < experts) layer->slots[next[ids[slot]]++] = slot;
}

static void arrange_input(const Layer *layer, const float *hidden, int64_t token) {
    int64_t width = layer->gate_up.columns;
    float *row = layer->inputs + token * padded(width);
    memset(row, 0, padded(width) * sizeof *row);
    for (int64_t column = 0; column < width; column++)
        row[position(&layer->gate_up, column)] = hidden[token * width + column];
}

static void activate(const Layer *layer, Group group, int64_t first, float *panel) {
    int64_t intermediate = layer->down.columns, rows = smaller(MAX_ROWS, intermediate - first);
    const float *inputs[MAX_INPUTS];
    float gate[MAX_INPUTS][MAX_ROWS], up[MAX_INPUTS][MAX_ROWS];
    for (int64_t i = 0; i < group.count; i++)
        inputs[i] = layer->inputs + layer->slots[group.first + i] / layer->top_k * padded(layer->gate_up.columns);
    project(&layer->gate_up, group.expert, first, rows, inputs, group.count, panel, gate);
    project(&layer->gate_up, group.expert, intermediate + first, rows, inputs, group.count, panel, up);
    for (int64_t i = 0; i < group.count; i++) {
        float *row = layer->activations + (group.first + i) * padded(intermediate);
        for (int64_t r = 0; r < rows; r++)
            row[position(&layer->down, first + r)] = gate[i][r] / (1.0f + expf(-gate[i][r])) * up[i][r];
        if (first + rows == intermediate)
            for (int64_t column = intermediate; column < padded(intermediate); column++)
                row[position(&layer->down, column)] = 0.0f;
    }
}

static void add_down(const Layer *layer, Group group, int64_t first, float *panel) {
    int64_t width = layer->down.rows, rows = smaller(MAX_ROWS, width - first);
    const float *inputs[MAX_INPUTS];
    float products[MAX_INPUTS][MAX_ROWS];
    for (int64_t i = 0; i < group.count; i++)
        inputs[i] = layer->activations + (group.first + i) * padded(layer->down.columns);
    project(&layer->down, group.expert, first, rows, inputs, group.count, panel, products);
    for (int64_t i = 0; i < group.count; i++) {
        int64_t slot = layer->slots[group.first + i];
        float *row = layer->output + slot / layer->top_k * width + first, weight = layer->topk_weights[slot];
        for (int64_t r = 0; r < rows; r++) row[r] += weight * products[i][r];
    }
}

static void run(const Layer *layer, const float *hidden, int64_t tokens, float *panels, int64_t panel_size,
                int64_t threads) {
    int64_t inner_bands = ceil_div(layer->down.columns, MAX_ROWS), outer_bands = ceil_div(layer->down.rows, MAX_ROWS);
#pragma omp parallel num_threads(threads)
    {
        float *panel = panels + omp_get_thread_num() * panel_size;
#pragma omp for
        for (int64_t token = 0; token < tokens; token++) arrange_input(layer, hidden, token);
#pragma omp for schedule(guided)
        for (int64_t task = 0; task < layer->group_count * inner_bands; task++)
            activate(layer, layer->groups[task / inner_bands], task % inner_bands * MAX_ROWS, panel);
        /* Static schedules of one length give a thread the same bands for every group, so no barrier is needed. */
        for (int64_t group = 0; group < layer->group_count; group++) {
#pragma omp for schedule(static) nowait
            for (int64_t band = 0; band < outer_bands; band++)
                add_down(layer, layer->groups[group], band * MAX_ROWS, panel);
        }
    }
}

/* `output` starts as zeros. */
int swe2_moe(const float *hidden, const int64_t *ids, const float *topk_weights, int64_t tokens, int64_t top_k,
             const uint8_t *gate_up_codes, const void *gate_up_scales, const float *gate_up_global_scales,
             const uint8_t *down_codes, const void *down_scales, const float *down_global_scales, int64_t experts,
             int64_t width, int64_t intermediate, float *output, int64_t threads) {
    int64_t slots = tokens * top_k, panel_size = PANEL_ROWS * padded(width > intermediate ? width : intermediate);
    Layer layer = {
        .gate_up = {gate_up_codes, gate_up_scales, gate_up_global_scales, 2 * intermediate, width},
        .down = {down_codes, down_scales, down_global_scales, width, intermediate},
        .topk_weights = topk_weights,
        .top_k = top_k,
        .slots = malloc(slots * sizeof(int64_t)),
        .groups = malloc((experts + slots / MAX_INPUTS) * sizeof(Group)),
        .inputs = aligned_alloc(64, tokens * padded(width) * sizeof(float)),
        .activations = aligned_alloc(64, slots * padded(intermediate) * sizeof(float)),
        .output = output,
    };
    int64_t *next = calloc(experts, sizeof *next);
    float *panels = aligned_alloc(64, threads * panel_size * sizeof(float));
    int failed = !(layer.slots && layer.groups && layer.inputs && layer.activations && next && panels);
    if (!failed) {
        group_slots(&layer, ids, slots, experts, next);
        run(&layer, hidden, tokens, panels, panel_size, threads);
    }
    free(layer.slots);
    free(layer.groups);
    free(layer.inputs);
    free(layer.activations);
    free(next);
    free(panels);
    return failed;
}
