/* A mock of cuDNN for the dry GPU. Each convolution has one engine, which needs no workspace.
 * onnxruntime_cuda.py builds it, with a stub that does nothing for every other entry point. */
#include <cudnn.h>
#include <stdlib.h>

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
const char *cudnnGetErrorString(cudnnStatus_t status) { return "dry cuDNN"; }
cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) { *handle = malloc(8); return 0; }

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *made) {
    *made = malloc(8);
    return 0;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const of, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t asked, int64_t *count, void *out) {
    int is_one_descriptor = type == CUDNN_TYPE_BACKEND_DESCRIPTOR && asked == 1;
    if (count) *count = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || type == CUDNN_TYPE_INT64 || is_one_descriptor;
    if (out && asked && type == CUDNN_TYPE_INT64) *(int64_t *)out = 0;
    if (out && asked && type == CUDNN_TYPE_INT32) *(int32_t *)out = 0;
    return 0;
}

#define NO_BYTES(name) \
    cudnnStatus_t name(cudnnHandle_t handle, const cudnnReduceTensorDescriptor_t reduction, \
                       const cudnnTensorDescriptor_t x, const cudnnTensorDescriptor_t y, size_t *bytes) { *bytes = 0; return 0; }
NO_BYTES(cudnnGetReductionWorkspaceSize)
NO_BYTES(cudnnGetReductionIndicesSize)
