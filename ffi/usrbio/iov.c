// Buffers. `iovh` is the cgrt_buffer.
#include "layer.h"

#include <string.h>

// The UUID, which is zero for host memory, tells the importer which context it needs.
typedef struct handle_fields {
    uint8_t token[CGRT_BUFFER_TOKEN_BYTES];
    uint8_t device_uuid[16];
} handle_fields;

_Static_assert(sizeof(handle_fields) == sizeof(hf3fs_gpu_ipc_handle_t), "it is copied whole");

// All zero, with device -1, for an iov that is not open.
static cgrt_buffer_info info_of(const cgrt_buffer *buffer)
{
    cgrt_buffer_info info;
    cgrt_buffer_info_init(&info, sizeof info);
    if (!buffer || result_of(cgrt_buffer_get_info(buffer, &info)) || info.kind < CGRT_MEMORY_DEVICE)
        info.device = HOST;
    return info;
}

static cgrt_buffer *buffer_in(const struct hf3fs_iov *iov)
{
    return iov ? iov->iovh : NULL;
}

static int fill_in(struct hf3fs_iov *iov, cgrt_buffer *buffer, const uint8_t *id,
                   const char *mount_point, size_t size, size_t block_size, int numa)
{
    cgrt_buffer_info info = info_of(buffer);
    // Built aside, since `id` and `mount_point` may be the struct's own.
    struct hf3fs_iov made = {.base = info.address,
                             .iovh = buffer,
                             .size = size ? size : info.size,
                             .block_size = block_size,
                             .numa = numa};
    int result = made.size > info.size || block_size > made.size ? -EINVAL : 0;
    if (id)
        memcpy(made.id, id, sizeof made.id);
    else if (!result)
        result = result_of(cgrt_buffer_get_id(buffer, (uint8_t *)made.id));
    // Memory that cannot be shared has no id.
    if (result && result != -ENOTSUP) {
        cgrt_buffer_destroy(buffer);
        return result;
    }
    memcpy(made.mount_point, mount_point, strlen(mount_point));
    *iov = made;
    return 0;
}

static cgrt_buffer_config config_for(size_t size, const uint8_t *id)
{
    cgrt_buffer_config config;
    cgrt_buffer_config_init(&config, sizeof config);
    config.size = size;
    config.id = id;
    return config;
}

static int check_new(const struct hf3fs_iov *iov, const char *mount_point, size_t size)
{
    return iov && size ? check_mount_point(mount_point) : -EINVAL;
}

static int create_on_host(struct hf3fs_iov *iov, const char *mount_point, size_t size,
                          size_t block_size, int numa)
{
    cgrt_context *context = NULL;
    cgrt_buffer *buffer = NULL;
    cgrt_buffer_config config = config_for(size, NULL);
    TRY(check_new(iov, mount_point, size));
    TRY(context_on(HOST, &context));
    config.kind = CGRT_MEMORY_HOST;
    config.numa_node = numa < 0 ? CGRT_ANY_NODE : numa;
    int result = result_of(cgrt_buffer_create(context, &config, &buffer));
    // The node is a hint.
    if (result == -EINVAL && numa >= 0) {
        config.numa_node = CGRT_ANY_NODE;
        result = result_of(cgrt_buffer_create(context, &config, &buffer));
    }
    return result ? result : fill_in(iov, buffer, NULL, mount_point, size, block_size, numa);
}

int create_on_device(struct hf3fs_iov *iov, const char *mount_point, size_t size, size_t block_size,
                     int device)
{
    cgrt_context *context = NULL;
    cgrt_buffer *buffer = NULL;
    const cgrt_buffer_config config = config_for(size, NULL);
    TRY(check_new(iov, mount_point, size));
    TRY(context_for_request(device, &context));
    TRY(result_of(cgrt_buffer_create(context, &config, &buffer)));
    return fill_in(iov, buffer, NULL, mount_point, size, block_size, -1 - device);
}

int hf3fs_iovcreate(struct hf3fs_iov *iov, const char *mount_point, size_t size, size_t block_size,
                    int numa)
{
    bool on_device = false;
    if (numa < 0)
        TRY(read_device_required(&on_device));
    return on_device ? create_on_device(iov, mount_point, size, block_size, -(numa + 1))
                     : create_on_host(iov, mount_point, size, block_size, numa);
}

static int check_device(int device)
{
    cgrt_context *context = NULL;
    if (device < 0)
        return -ENODEV;
    return hf3fs_gdr_available() ? context_on(device, &context) : -ENOTSUP;
}

int hf3fs_iovcreate_device(struct hf3fs_iov *iov, const char *mount_point, size_t size,
                           size_t block_size, int device_id)
{
    cgrt_context *context = NULL;
    int result = check_device(device_id);
    if (result != -ENOTSUP)
        return result ? result : create_on_device(iov, mount_point, size, block_size, device_id);
    TRY(context_for_request(device_id, &context)); // which refuses or logs, as the settings say
    return create_on_host(iov, mount_point, size, block_size, 0);
}

int hf3fs_iovopen_device(struct hf3fs_iov *iov, const uint8_t id[16], const char *mount_point,
                         size_t size, size_t block_size, int device_id)
{
    TRY(check_device(device_id));
    return hf3fs_iovopen(iov, id, mount_point, size, block_size, -1 - device_id);
}

int hf3fs_iovwrap_device(struct hf3fs_iov *iov, void *base, const uint8_t id[16],
                         const char *mount_point, size_t size, size_t block_size, int device_id)
{
    TRY(check_device(device_id));
    return hf3fs_iovwrap(iov, base, id, mount_point, size, block_size, -1 - device_id);
}

int hf3fs_iovopen(struct hf3fs_iov *iov, const uint8_t id[16], const char *mount_point, size_t size,
                  size_t block_size, int numa)
{
    cgrt_context *context = NULL;
    cgrt_buffer *buffer = NULL;
    cgrt_buffer_info info;
    cgrt_buffer_info_init(&info, sizeof info);
    TRY(iov && id ? check_mount_point(mount_point) : -EINVAL);
    TRY(result_of(cgrt_buffer_inspect(id, &info)));
    TRY(context_on(info.kind == CGRT_MEMORY_DEVICE ? info.device : HOST, &context));
    TRY(result_of(cgrt_buffer_open(context, id, &buffer)));
    return fill_in(iov, buffer, id, mount_point, size, block_size, numa);
}

static int describe(int device, const void *pointer, cgrt_memory_info *info)
{
    cgrt_context *context = NULL;
    cgrt_memory_info_init(info, sizeof *info);
    TRY(context_on(device, &context));
    return result_of(cgrt_memory_query(context, pointer, info));
}

// Any GPU's context can tell, and a buffer of the host's needs none to be started.
static int device_holding(const void *pointer, int numa)
{
    cgrt_memory_info info;
    int32_t first = 0;
    if (!describe(HOST, pointer, &info) && info.base)
        return HOST;
    bool told = numa < 0 && !describe(-(numa + 1), pointer, &info);
    if (!told && hf3fs_gdr_available() && !result_of(cgrt_device_detect(&first)))
        told = !describe(first, pointer, &info);
    return told && info.kind > CGRT_MEMORY_HOST ? info.device : HOST;
}

int hf3fs_iovwrap(struct hf3fs_iov *iov, void *base, const uint8_t id[16], const char *mount_point,
                  size_t size, size_t block_size, int numa)
{
    cgrt_context *context = NULL;
    cgrt_buffer *buffer = NULL;
    const cgrt_buffer_config config = config_for(size, id);
    TRY(iov && base ? check_mount_point(mount_point) : -EINVAL);
    TRY(context_on(device_holding(base, numa), &context));
    TRY(result_of(cgrt_buffer_wrap(context, &config, base, &buffer)));
    return fill_in(iov, buffer, id, mount_point, size, block_size, numa);
}

void hf3fs_iovunlink(struct hf3fs_iov *iov)
{
    cgrt_buffer_unlink(buffer_in(iov));
}

void hf3fs_iovdestroy(struct hf3fs_iov *iov)
{
    cgrt_buffer_destroy(buffer_in(iov));
    if (iov)
        *iov = (struct hf3fs_iov){0};
}

int hf3fs_iov_mem_type(const struct hf3fs_iov *iov)
{
    cgrt_memory_kind kind = info_of(buffer_in(iov)).kind;
    if (kind == CGRT_MEMORY_MANAGED)
        return HF3FS_MEM_MANAGED;
    return kind == CGRT_MEMORY_DEVICE ? HF3FS_MEM_DEVICE : HF3FS_MEM_HOST;
}

int hf3fs_iov_device_id(const struct hf3fs_iov *iov)
{
    return info_of(buffer_in(iov)).device;
}

int hf3fs_iovsync(const struct hf3fs_iov *iov, int direction)
{
    // A device can write to pinned memory, so the host's is waited for as well.
    int result = result_of(cgrt_buffer_sync(buffer_in(iov), NULL, (cgrt_sync_direction)direction));
    return buffer_in(iov) && hf3fs_iov_mem_type(iov) == HF3FS_MEM_HOST ? 0 : result;
}

// Leaves it as it is for the HOST.
static int uuid_of(int device, uint8_t *uuid)
{
    cgrt_device_info info;
    cgrt_device_info_init(&info, sizeof info);
    if (device == HOST)
        return 0;
    TRY(result_of(cgrt_device_get_info(device, &info)));
    memcpy(uuid, info.uuid, sizeof info.uuid);
    return 0;
}

int hf3fs_iov_export_handle(const struct hf3fs_iov *iov, hf3fs_gpu_ipc_handle_t *handle)
{
    handle_fields fields = {0};
    TRY(handle ? result_of(cgrt_buffer_export(buffer_in(iov), fields.token)) : -EINVAL);
    TRY(uuid_of(hf3fs_iov_device_id(iov), fields.device_uuid));
    memcpy(handle, &fields, sizeof fields);
    return 0;
}

int hf3fs_iov_import_handle(struct hf3fs_iov *iov, const hf3fs_gpu_ipc_handle_t *handle,
                            const char *mount_point)
{
    handle_fields fields;
    cgrt_context *context = NULL;
    cgrt_buffer *buffer = NULL;
    TRY(iov && handle ? check_mount_point(mount_point) : -EINVAL);
    memcpy(&fields, handle, sizeof fields);
    // With no match it goes to the host's context, which then says what is wrong.
    uint8_t uuid[sizeof fields.device_uuid] = {0};
    int device = HOST;
    while (memcmp(uuid, fields.device_uuid, sizeof uuid) != 0)
        if (uuid_of(++device, uuid)) {
            device = HOST;
            break;
        }
    TRY(context_on(device, &context));
    TRY(result_of(cgrt_buffer_import(context, fields.token, &buffer)));
    return fill_in(iov, buffer, NULL, mount_point, 0, 0, -(device + 1));
}
