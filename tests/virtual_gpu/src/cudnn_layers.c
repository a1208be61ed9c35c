/* cuDNN's older API, through which torch runs batch norm and RNNs. Each call is one kernel.
 *
 * cudnn.h is not included, so that a call can be declared by its leading arguments alone.
 */
#include "runtime.h"

enum status { SUCCESS = 0, EXECUTION_FAILED = 5000 };
enum cell { RELU, TANH, LSTM, GRU };
enum { MAX_DIMENSIONS = 8, INFERENCE = 0 };

#define DESCRIPTOR(name, bytes)                                    \
    enum status cudnnCreate##name##Descriptor(void **descriptor) { \
        *descriptor = calloc(1, bytes);                            \
        return SUCCESS;                                            \
    }                                                              \
    enum status cudnnDestroy##name##Descriptor(void *descriptor) { \
        free(descriptor);                                          \
        return SUCCESS;                                            \
    }

#define ROUTINE(name)                                               \
    enum status cudnn##name(struct handle *handle) {                \
        LOCKED;                                                     \
        return launch_with(handle, 0) ? EXECUTION_FAILED : SUCCESS; \
    }

/* ---- Tensors ---- */

struct tensor {
    int type, rank, sizes[MAX_DIMENSIONS], strides[MAX_DIMENSIONS];
};

DESCRIPTOR(Tensor, sizeof(struct tensor))

enum status cudnnSetTensorNdDescriptor(struct tensor *tensor, int type, int rank, const int *sizes,
                                       const int *strides) {
    *tensor = (struct tensor){.type = type, .rank = MIN(rank, MAX_DIMENSIONS)};
    memcpy(tensor->sizes, sizes, tensor->rank * sizeof(int));
    memcpy(tensor->strides, strides, tensor->rank * sizeof(int));
    return SUCCESS;
}

enum status cudnnGetTensorNdDescriptor(const struct tensor *tensor, int room, int *type, int *rank,
                                       int *sizes, int *strides) {
    *type = tensor->type;
    *rank = tensor->rank;
    memcpy(sizes, tensor->sizes, MIN(room, tensor->rank) * sizeof(int));
    memcpy(strides, tensor->strides, MIN(room, tensor->rank) * sizeof(int));
    return SUCCESS;
}

DESCRIPTOR(Filter, 1)
IGNORED(cudnnSetFilterNdDescriptor)

/* ---- Batch norm, which needs no scratch here ---- */

enum status cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    void *handle, int mode, int operations, void *x, void *z, void *y, void *statistics,
    void *activation, size_t *bytes) {
    *bytes = 0;
    return SUCCESS;
}

enum status cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    void *handle, int mode, int operations, void *x, void *y, void *dy, void *dz, void *dx,
    void *statistics, void *activation, size_t *bytes) {
    *bytes = 0;
    return SUCCESS;
}

enum status cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    void *handle, int mode, int operations, void *activation, void *x, size_t *bytes) {
    *bytes = 0;
    return SUCCESS;
}

ROUTINE(BatchNormalizationForwardInference)
ROUTINE(BatchNormalizationForwardTrainingEx)
ROUTINE(BatchNormalizationBackwardEx)

/* ---- RNNs. The weights have their true size; the scratch is rough. ---- */

struct rnn {
    enum cell cell;
    int type, directions, layers, inputs, hidden, outputs;
    bool has_biases;
};

struct sequences {
    int64_t tokens;
};

DESCRIPTOR(RNN, sizeof(struct rnn))
DESCRIPTOR(RNNData, sizeof(struct sequences))
DESCRIPTOR(Dropout, 1)
IGNORED(cudnnSetDropoutDescriptor)
IGNORED(cudnnRestoreDropoutDescriptor)

/* As on an H100. */
enum status cudnnDropoutGetStatesSize(struct handle *handle, size_t *bytes) {
    *bytes = handle->context->card->multiprocessors * 48 * 1024;
    return SUCCESS;
}

enum status cudnnSetRNNDescriptor_v8(struct rnn *rnn, int algorithm, enum cell cell, int bias_mode,
                                     int is_bidirectional, int input_mode, int type, int math_type,
                                     int math_mode, int inputs, int hidden, int projected,
                                     int layers) {
    *rnn = (struct rnn){.cell = cell, .type = type, .directions = 1 + is_bidirectional,
                        .layers = layers, .inputs = inputs, .hidden = hidden,
                        .outputs = projected ? projected : hidden, .has_biases = bias_mode != 0};
    return SUCCESS;
}

enum status cudnnSetRNNDataDescriptor(struct sequences *data, int type, int layout, int length,
                                      int batch) {
    data->tokens = (int64_t)length * batch;
    return SUCCESS;
}

static int gates(const struct rnn *rnn) { return rnn->cell == LSTM ? 4 : rnn->cell == GRU ? 3 : 1; }

/* A layer in one direction has a matrix for each gate's input, one for each gate's state, and
 * perhaps a projection. All but the projection have a bias.
 */
static int matrix_count(const struct rnn *rnn) {
    return 2 * gates(rnn) + (rnn->outputs != rnn->hidden);
}

static struct tensor matrix(const struct rnn *rnn, int layer, int index) {
    int rows = rnn->hidden, columns = rnn->outputs;
    if (index < gates(rnn))
        columns = layer < rnn->directions ? rnn->inputs : rnn->directions * rnn->outputs;
    if (index == 2 * gates(rnn)) rows = rnn->outputs, columns = rnn->hidden;
    return (struct tensor){rnn->type, 3, {1, rows, columns}, {rows * columns, columns, 1}};
}

/* The bytes of the matrices that come before this one. The biases follow the last matrix. */
static size_t matrix_offset(const struct rnn *rnn, int layer, int index) {
    size_t elements = 0;
    for (int n = 0; n < layer * matrix_count(rnn) + index; n++)
        elements += matrix(rnn, n / matrix_count(rnn), n % matrix_count(rnn)).strides[0];
    return elements * cudnn_type_bytes(rnn->type);
}

static size_t bias_offset(const struct rnn *rnn, int layer, int index) {
    size_t before = rnn->has_biases ? layer * 2 * gates(rnn) + index : 0;
    return matrix_offset(rnn, rnn->layers * rnn->directions, 0) +
           before * rnn->hidden * cudnn_type_bytes(rnn->type);
}

enum status cudnnGetRNNWeightSpaceSize(void *handle, const struct rnn *rnn, size_t *bytes) {
    *bytes = bias_offset(rnn, rnn->layers * rnn->directions, 0);
    return SUCCESS;
}

enum status cudnnGetRNNWeightParams(void *handle, const struct rnn *rnn, int layer, size_t bytes,
                                    char *weights, int index, struct tensor *matrix_shape,
                                    void **matrix_address, struct tensor *bias_shape,
                                    void **bias_address) {
    bool has_bias = rnn->has_biases && index < 2 * gates(rnn);
    struct tensor bias = {rnn->type, has_bias ? 3 : 0, {1, rnn->hidden, 1}, {rnn->hidden, 1, 1}};
    if (matrix_shape) *matrix_shape = matrix(rnn, layer, index);
    if (matrix_address) *matrix_address = weights + matrix_offset(rnn, layer, index);
    if (bias_shape) *bias_shape = bias;
    if (bias_address) *bias_address = has_bias ? weights + bias_offset(rnn, layer, index) : NULL;
    return SUCCESS;
}

/* The largest terms of what an H100 answers for a narrow layer in one direction. */
enum status cudnnGetRNNTempSpaceSizes(void *handle, const struct rnn *rnn, int mode,
                                      const struct sequences *data, size_t *work, size_t *reserve) {
    size_t row = data->tokens * rnn->directions * cudnn_type_bytes(rnn->type);
    size_t weights = bias_offset(rnn, rnn->layers * rnn->directions, 0);
    size_t width = rnn->inputs + (5 * gates(rnn) + 1) * rnn->hidden;
    if (work) *work = rnn->layers * rnn->directions * 8 * MIB + weights + row * width;
    if (reserve) *reserve = mode == INFERENCE ? 0 : rnn->layers * (gates(rnn) + 1) * row * rnn->hidden;
    return SUCCESS;
}

ROUTINE(RNNForward)
ROUTINE(RNNBackwardData_v8)
ROUTINE(RNNBackwardWeights_v8)
