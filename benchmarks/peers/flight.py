"""Arrow Flight. Both ends keep the batches as they arrive, so it pays for no copy of ours."""

import pyarrow as pa
from pyarrow import flight

_BATCH = 2 << 20


class Server(flight.FlightServerBase):
    def bound_port(self):
        return self.port

    def do_put(self, context, descriptor, reader, writer):
        self._table = None  # so that its memory can be used again
        self._table = reader.read_all()

    def do_get(self, context, ticket):
        return flight.RecordBatchStream(self._table)


def up_and_down(client, data):
    """Return the pieces that came back."""
    table = pa.table({"data": data})
    writer, _ = client.do_put(flight.FlightDescriptor.for_path("data"), table.schema)
    with writer:
        writer.write_table(table, max_chunksize=_BATCH)
    column = client.do_get(flight.Ticket(b"data")).read_all()["data"]
    return (chunk.to_numpy() for chunk in column.chunks)


connect = flight.connect
